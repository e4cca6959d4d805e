#include "coordinator/load/requests.h"

#include <google/protobuf/util/message_differencer.h>

#include <algorithm>
#include <filesystem>
#include <set>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"
#include "loader/plan/spec.h"
#include "loader/storage/address.h"

namespace weightlift {
namespace {

// Equal for two spellings of a path, and for two revisions of a Hugging Face repository. It keeps
// "..", which may follow a link.
std::vector<std::string_view> PathComponents(std::string_view checkpoint) {
  std::vector<std::string_view> components = absl::StrSplit(checkpoint, '/', absl::SkipEmpty());
  if (!IsAddress(checkpoint)) std::erase(components, std::string_view("."));
  if (SchemeOf(checkpoint) != "hf") return components;
  if (components.size() > 1 && components[1] == "models") components.erase(components.begin() + 1);
  // After the scheme comes MODEL@REVISION, or ORG and then that.
  for (size_t i = 1; i < std::min<size_t>(components.size(), 3); ++i) {
    if (const size_t at = components[i].find('@'); at != std::string_view::npos) {
      components[i] = components[i].substr(0, at);
      break;
    }
  }
  return components;
}

}  // namespace

absl::Status CheckName(std::string_view what, std::string_view name) {
  constexpr size_t kLongest = 128;
  constexpr std::string_view kPunctuation = "._-/:@";
  if (!name.empty() && name.size() <= kLongest && std::ranges::all_of(name, [&](char c) {
        return absl::ascii_isalnum(c) || absl::StrContains(kPunctuation, c);
      })) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat("the ", what, " ", Quote(name), " must be 1 to ",
                                                 kLongest, " letters, digits or characters of ",
                                                 kPunctuation));
}

std::string DefaultName(const std::string& checkpoint) {
  std::error_code ignored;
  std::filesystem::path path = std::filesystem::absolute(checkpoint, ignored).lexically_normal();
  if (!path.has_filename()) path = path.parent_path();
  std::string name = path.filename().string().substr(0, 128);
  for (char& c : name) {
    if (!CheckName("name", {&c, 1}).ok()) c = '_';
  }
  return name.empty() ? "model" : name;
}

absl::Status CheckMayTakeName(const v1::LoadRequest& request, std::string_view fingerprint,
                              const internal::LoadRecord& holder) {
  const std::string& wanted = request.spec().checkpoint();
  const std::string& held = holder.request().spec().checkpoint();
  if (!request.name_is_default() || PathComponents(wanted) == PathComponents(held)) {
    return absl::OkStatus();
  }
  // Another way to the same files, such as a link.
  if (!fingerprint.empty() && fingerprint == holder.fingerprint()) return absl::OkStatus();
  return absl::AlreadyExistsError(
      absl::StrCat(Printable(wanted), " would be named ", Quote(request.name()),
                   " like the model from ", Printable(held), "; give it another --name, or --name ",
                   request.name(), " to make it that model's next version"));
}

absl::Status CheckRequest(const v1::LoadRequest& request) {
  WL_RETURN_IF_ERROR(CheckSpec(request.spec()));
  if (!request.request_id().empty()) {
    WL_RETURN_IF_ERROR(CheckName("request id", request.request_id()));
  }
  const uint32_t listed = request.workers_size();
  const uint32_t hosts = std::max(request.hosts(), listed);
  if (hosts == 0) {
    return absl::InvalidArgumentError("give the hosts, by number or as a list of workers");
  }
  WL_RETURN_IF_ERROR(CheckLimit("the job", hosts, kMaxHosts, "hosts"));
  if (listed > 0 && request.hosts() > 0 && listed != request.hosts()) {
    return absl::InvalidArgumentError(absl::StrCat("the request is for ",
                                                   Count(request.hosts(), "host"), ", but lists ",
                                                   Count(listed, "worker")));
  }
  std::set<std::string_view> seen;
  for (const std::string& worker : request.workers()) {
    WL_RETURN_IF_ERROR(CheckName("worker id", worker));
    if (seen.insert(worker).second) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("the worker ", Quote(worker), " is listed twice"));
  }
  return absl::OkStatus();
}

absl::Duration WaitOf(const v1::LoadRequest& request) {
  constexpr uint32_t kDefaultSeconds = 300;
  return absl::Seconds(request.has_wait_seconds() ? request.wait_seconds() : kDefaultSeconds);
}

bool IsSameLoad(v1::LoadRequest a, v1::LoadRequest b) {
  for (v1::LoadRequest* request : {&a, &b}) {
    request->clear_request_id();
    request->clear_wait_seconds();
    request->clear_name_is_default();
    v1::LoadSpec& spec = *request->mutable_spec();
    if (spec.preset() == "replicate") spec.clear_layout();
    if (spec.strategy() == "auto") spec.clear_strategy();
  }
  return google::protobuf::util::MessageDifferencer::Equals(a, b);
}

}  // namespace weightlift
