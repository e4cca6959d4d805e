#include "loader/storage/hub/api.h"

#include <algorithm>
#include <optional>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/json_tree.h"
#include "base/status.h"
#include "base/text.h"
#include "loader/storage/address.h"
#include "loader/storage/hub/login.h"

namespace weightlift {
namespace {

// The Hub allows a repository a tenth as many files, and lists a thousand on a page.
constexpr size_t kMaxFiles = 1'000'000;
constexpr size_t kMaxPages = 10'000;

// `what`, and where `body` is not JSON, if it is not.
std::string WithSyntaxError(const std::string& what, std::string_view body) {
  const absl::Status syntax = CheckJsonSyntax(body);
  return syntax.ok() ? what : absl::StrCat(what, " (", syntax.message(), ")");
}

}  // namespace

// A file of one commit on the Hub. It needs no ETag and no condition: the files of a commit never
// change.
class HubApi::Object final : public RemoteObject {
 public:
  Object(HubApi api, HubAddress address, uint64_t size)
      : RemoteObject({.size = size, .version = address.revision, .redirects = true}),
        api_(std::move(api)),
        address_(std::move(address)) {}

  absl::StatusOr<HttpRequest> NewGet(bool /*refused*/) const override {
    return api_.NewGet(absl::StrCat(api_.settings_.endpoint, "/", address_.model, "/resolve/",
                                    address_.revision, "/", PercentEncode(address_.path, true)));
  }

  absl::Status Explain(const HttpResponse& response) const override {
    return Annotate(api_.Explain(response, address_), Printable(address_.Text()));
  }

 private:
  const HubApi api_;
  const HubAddress address_;
};

std::shared_ptr<const RemoteObject> HubApi::NewObject(const HubAddress& address,
                                                      uint64_t size) const {
  return std::make_shared<Object>(*this, address, size);
}

absl::StatusOr<std::string> HubApi::Resolve(const HubAddress& address) const {
  WL_ASSIGN_OR_RETURN(
      const HttpResponse response,
      Get(absl::StrCat(settings_.endpoint, "/api/models/", address.model, "/revision/",
                       PercentEncode(address.revision, false), "?expand=sha"),
          address));
  std::optional<std::string> commit = ParseHubCommit(response.body);
  if (!commit) return Malformed(WithSyntaxError("no commit for the revision", response.body));
  return *std::move(commit);
}

absl::StatusOr<HubFiles> HubApi::ListCommit(const HubAddress& address) const {
  std::string url = absl::StrCat(settings_.endpoint, "/api/models/", address.model, "/tree/",
                                 address.revision, "?recursive=true&expand=false");
  HubFiles files;
  for (std::set<std::string> seen; !url.empty();) {
    if (!seen.insert(url).second || seen.size() > kMaxPages || files.size() > kMaxFiles) {
      return Malformed("a listing that does not end");
    }
    WL_ASSIGN_OR_RETURN(const HttpResponse response, Get(url, address));
    std::optional<HubFiles> page = ParseHubPage(response.body);
    if (!page) return Malformed(WithSyntaxError("a listing that cannot be read", response.body));
    files.merge(*page);
    url = NextHubPage(url, response.Header("link"));
  }
  return files;
}

absl::StatusOr<HttpRequest> HubApi::NewGet(std::string url) const {
  if (!url.starts_with("https://") && !url.starts_with("http://")) {
    return absl::InvalidArgumentError("HF_ENDPOINT must start with https:// or http://");
  }
  HttpRequest request = {.url = std::move(url),
                         .to_store = true,
                         .advice_if_limited =
                             "the Hub allows more requests with a token in HF_TOKEN, and a "
                             "model that `weightlift fetch` has cached needs hardly any"};
  WL_ASSIGN_OR_RETURN(const std::string token, CurrentHubToken(settings_));
  if (!std::ranges::all_of(token, absl::ascii_isgraph)) {
    return absl::InvalidArgumentError(absl::StrCat("the token in ",
                                                   Printable(settings_.token_source),
                                                   " has a space or a character that none has"));
  }
  if (!token.empty()) request.headers.emplace_back("Authorization", "Bearer " + token);
  return request;
}

absl::StatusOr<HttpResponse> HubApi::Get(std::string url, const HubAddress& address) const {
  WL_ASSIGN_OR_RETURN(const HttpRequest request, NewGet(std::move(url)));
  absl::StatusOr<HttpResponse> response = Fetch(request);
  if (absl::IsUnavailable(response.status())) {
    // The cache is not used unasked, since its branches may be old.
    return absl::UnavailableError(absl::StrCat(
        response.status().message(), "; to load from the local cache alone, set HF_HUB_OFFLINE=1"));
  }
  if (!response.ok() || response->status == 200) return response;
  return Explain(*response, {.model = address.model, .revision = address.revision});
}

std::string HubApi::Shown() const { return Printable(WithoutSecrets(settings_.endpoint)); }

absl::Status HubApi::Malformed(std::string_view what) const {
  return absl::UnavailableError(absl::StrCat(Shown(), " sent ", what, "; check HF_ENDPOINT"));
}

absl::Status HubApi::Explain(const HttpResponse& response, const HubAddress& address) const {
  const std::string code = response.Header("x-error-code");
  const std::string model = Quote(address.model);
  const bool has_token = !CurrentHubToken(settings_).value_or("").empty();
  const std::string token = "the token in " + Printable(settings_.token_source);
  constexpr std::string_view kLogIn = "set HF_TOKEN or run `hf auth login`";
  const auto missing = [&](const auto&... parts) {
    return absl::NotFoundError(absl::StrCat(Shown(), " has no ", parts...));
  };
  const auto denied = [](const auto&... parts) {
    return absl::PermissionDeniedError(absl::StrCat(parts...));
  };

  if (code == "GatedRepo") {
    return denied("the model is gated, and ",
                  has_token ? token + " has not been granted access" : "no token was found",
                  "; ask for access at ", Shown(), "/", address.model, has_token ? "" : ", then ",
                  has_token ? "" : kLogIn);
  }
  if (code == "EgressLimitReached") return denied("the account's limit on downloads is reached");
  if (response.Header("x-error-message") == "Access to this resource is disabled.") {
    return denied(Shown(), " has disabled access to the model");
  }
  if (code == "RevisionNotFound") {
    return missing("revision ", Quote(address.revision), " of the model ", model);
  }
  if (response.status == 401 && has_token && code != "RepoNotFound") {
    return denied(Shown(), " rejected ", token, " as invalid or expired; replace or remove it",
                  settings_.token.empty() ? ", as with `hf auth login --force`" : "");
  }
  // The Hub does not let on whether a private model exists.
  if (response.status == 401 || code == "RepoNotFound") {
    return missing(
        "model ", model, ", or it is private and ",
        has_token ? token + " has no access to it" : absl::StrCat("needs a token: ", kLogIn));
  }
  if (response.status == 403) {
    return denied("no permission to read it (HTTP 403)",
                  has_token ? "; check the scope of " + token : absl::StrCat("; ", kLogIn));
  }
  if (response.status == 404) {
    return address.path.empty()
               ? missing("model ", model, " with a revision ", Quote(address.revision))
               : missing("such file, though it lists it");
  }
  return absl::UnavailableError(absl::StrCat(Shown(), " answered with HTTP ", response.status));
}

std::string NextHubPage(std::string_view url, std::string_view link_header) {
  for (const std::string_view link : absl::StrSplit(link_header, '<')) {
    const size_t end = link.find('>');
    if (end == std::string_view::npos) continue;
    const std::string about = absl::AsciiStrToLower(link.substr(end));
    if (!absl::StrContains(about, "rel=\"next\"") && !absl::StrContains(about, "rel=next"))
      continue;
    const std::string_view next = link.substr(0, end);
    const std::string_view root = url.substr(0, url.find('/', url.find("://") + 3) + 1);
    if (next.starts_with(root)) return std::string(next);
    return absl::StrCat(url.substr(0, url.find('?')), next.substr(std::min(next.find('?'), end)));
  }
  return "";
}

}  // namespace weightlift
