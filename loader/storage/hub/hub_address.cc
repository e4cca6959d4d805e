#include "loader/storage/hub/hub_address.h"

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/text.h"
#include "loader/cache/hashes.h"
#include "loader/storage/address.h"

namespace weightlift {
namespace {

using Parts = std::vector<std::string_view>;

bool IsPlainPart(std::string_view part) {
  return !part.empty() && part != "." && part != ".." &&
         std::ranges::none_of(part, absl::ascii_iscntrl);
}

bool IsName(std::string_view name) {
  const auto fits = [](char c) { return absl::ascii_isalnum(c) || absl::StrContains("._-", c); };
  // In the cache, "--" stands for the slash.
  return IsPlainPart(name) && std::ranges::all_of(name, fits) && !absl::StrContains(name, "--");
}

}  // namespace

bool HubAddress::resolved() const { return IsHexHash(revision); }

std::string HubAddress::Text() const {
  return absl::StrCat("hf://", model, "@", revision, path.empty() ? "" : "/", path);
}

absl::StatusOr<HubAddress> ParseHubAddress(std::string_view address) {
  const auto refuse = [&](std::string_view cause) {
    return absl::InvalidArgumentError(absl::StrCat(
        Printable(address), " ", cause, "; the form is hf://org/model[@revision][/path]"));
  };
  const std::string short_form = WithoutRepositoryType(address);
  Parts parts = absl::StrSplit(absl::StripPrefix(short_form, "hf://"), '/', absl::SkipEmpty());
  if (parts.empty() || parts[0] == "models") return refuse("names no model");
  if (parts.size() > 2 &&
      std::ranges::count(Parts{"datasets", "spaces", "kernels", "buckets"}, parts[0]) > 0) {
    return refuse("is not in a model's repository, and only those can be read");
  }
  auto rest = parts.begin() + (parts.size() == 1 || absl::StrContains(parts[0], '@') ? 1 : 2);
  HubAddress out;
  std::string_view& name = rest[-1];
  Parts names(parts.begin(), rest);
  if (const size_t at = name.find('@'); at != std::string_view::npos) {
    names.back() = name.substr(0, at);
    name.remove_prefix(at + 1);
    const auto first = rest - 1;
    if (name == "refs" && parts.end() - rest >= 2) rest += 2;
    out.revision =
        absl::StrReplaceAll(absl::StrJoin(first, rest, "/"), {{"%2F", "/"}, {"%2f", "/"}});
    if (!std::ranges::all_of(Parts(absl::StrSplit(out.revision, '/')), IsPlainPart)) {
      return refuse("has no valid revision after its '@'");
    }
  }
  if (!std::ranges::all_of(names, IsName)) return refuse("has no valid name of a model");
  out.model = absl::StrJoin(names, "/");
  Parts path(rest, parts.end());
  std::erase(path, ".");
  if (!std::ranges::all_of(path, IsPlainPart)) return refuse("has '..' or a control character");
  out.path = absl::StrJoin(path, "/");
  return out;
}

}  // namespace weightlift
