// The driver of http:// and https://. It only ever sends GET, which is all that a signed address
// allows. The path of an address is sent as it is, with escapes added for what a path cannot hold,
// so names from listings and indexes can simply be joined to it.
#include <algorithm>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "base/parallel.h"
#include "base/static_pattern.h"
#include "base/status.h"
#include "base/text.h"
#include "base/units.h"
#include "loader/storage/address.h"
#include "loader/storage/http/index_page.h"
#include "loader/storage/http/url.h"
#include "loader/storage/http/web_object.h"
#include "loader/storage/registry.h"
#include "re2/re2.h"

namespace weightlift {
namespace {

constexpr uint64_t kMaxPageBytes = 16 * kMiB;
constexpr int kProbeThreads = 8;
// Enough for most pages, which would else cost their connection, and for most configs.
constexpr uint64_t kPeekBytes = 64 * kKiB;
constexpr StaticPattern kConfiguredName = {R"re("transformers_weights"\s*:\s*"([^"/\\]+))re"};

// What a folder with no index page is asked for, the likeliest first.
std::vector<std::string> UsualNames() {
  std::vector<std::string> names;
  for (const std::string_view stem :
       {"model", "diffusion_pytorch_model", "pytorch_model", "consolidated", "adapter_model"}) {
    for (const std::string_view variant : {"", ".fp16", ".bf16"}) {
      names.push_back(absl::StrCat(stem, ".safetensors.index", variant, ".json"));
      names.push_back(absl::StrCat(stem, variant, ".safetensors"));
      if (stem != "model" && stem != "diffusion_pytorch_model") break;
    }
  }
  names.emplace_back("config.json");
  return names;
}

bool LooksLikeFile(std::string_view name) {
  return name.ends_with(".safetensors") || name.ends_with(".json");
}

bool Exists(const HttpResponse& response) {
  return response.status / 100 == 2 || response.status == 416;
}

bool IsDenied(const HttpResponse& response) {
  return response.status == 401 || response.status == 403;
}

bool EndsInSlash(const HttpResponse& response) {
  return WithoutSecrets(response.url).ends_with('/');
}

// A body that simply ends with its connection may have been cut short.
bool IsWhole(const HttpResponse& page) {
  return page.headers.contains("content-length") ||
         absl::StrContainsIgnoreCase(page.Header("transfer-encoding"), "chunked") ||
         absl::StrContainsIgnoreCase(page.body, "</html>");
}

// Where the host's name, with any user and port, ends.
size_t PathStart(std::string_view address) {
  return std::min(address.find('/', SchemeOf(address).size() + 3), address.size());
}

// The ObjectStore of web servers. It lists a folder by its index page, or by trying usual names.
class WebStore final : public ObjectStore {
 public:
  explicit WebStore(std::string_view given) {
    const std::string_view scheme = SchemeOf(given);
    if (scheme != "http" && scheme != "https") return;
    const std::string plain = WithoutSecrets(given);
    scope_ = plain.substr(0, std::max(plain.rfind('/'), PathStart(plain))) + "/";
    std::string_view rest = given.substr(scheme.size() + 3);
    if (const size_t at = rest.substr(0, rest.find('/')).rfind('@'); at != std::string_view::npos) {
      std::string user = UnescapeUrl(rest.substr(0, at));
      if (!absl::StrContains(user, ':')) user += ':';
      authorization_ = "Basic " + absl::Base64Escape(user);
      rest.remove_prefix(at + 1);
    }
    rest = rest.substr(0, rest.find('#'));
    query_ = rest.substr(std::min(rest.find('?'), rest.size()));
  }

  absl::StatusOr<EntryKind> Stat(const std::string& address) override {
    WL_ASSIGN_OR_RETURN(const HttpResponse response, Peek(address));
    if (Exists(response))
      return IsFolder(address, response) ? EntryKind::kFolder : EntryKind::kFile;
    if (LooksLikeFile(address)) return ExplainWebResponse(address, response);
    // A server need not know that it has folders, and may hide which names it lacks.
    WL_RETURN_IF_ERROR(List(std::string(absl::StripSuffix(address, "/"))).status());
    return EntryKind::kFolder;
  }

  absl::StatusOr<std::vector<std::string>> List(const std::string& folder) override {
    const std::string base = absl::StrCat(absl::StripSuffix(folder, "/"), "/");
    HttpRequest get = NewGet(base);
    get.max_body_bytes = kMaxPageBytes;
    WL_ASSIGN_OR_RETURN(const HttpResponse page, Send(folder, get));
    const bool has_page = page.status == 200 && IsWebPage(page) && EndsInSlash(page);
    if (has_page && !IsWhole(page)) {
      return absl::UnavailableError(absl::StrCat(
          "the index page of ", Printable(folder),
          " may have been cut short, as it has no length and no </html>; try again, or give the "
          "address of the checkpoint's file or index"));
    }
    std::vector<std::string> names;
    if (has_page) names = NamesInIndexPage(page.body, WithoutSecrets(page.url));
    // With the slash it is the folder of a file that was named, whose other files matter little.
    // Hidden folders and those above are looked into only to explain an error.
    const bool worth_probing = !folder.ends_with('/') && !absl::StrContains(folder, "/.") &&
                               !LooksLikeFile(folder) && std::ranges::none_of(names, LooksLikeFile);
    bool all_denied = IsDenied(page);
    if (worth_probing) WL_RETURN_IF_ERROR(Probe(base, names, all_denied));
    if (has_page || !names.empty()) return names;
    if (all_denied || (!Exists(page) && !IsDenied(page) && page.status != 404)) {
      return ExplainWebResponse(folder, page);
    }
    return absl::NotFoundError(absl::StrCat(
        Printable(folder),
        " was not found, or is a folder with no index page and no weights of a "
        "usual name, such as model.safetensors; if so, give the address of its file or index"));
  }

  absl::StatusOr<std::shared_ptr<const RemoteObject>> Find(const std::string& address) override {
    WL_ASSIGN_OR_RETURN(HttpResponse response, Peek(address));
    if (Exists(response) && IsTooNewToVersion(response)) {
      absl::SleepFor(absl::Seconds(1));
      WL_ASSIGN_OR_RETURN(response, Peek(address));
    }
    if (!Exists(response)) return ExplainWebResponse(address, response);
    if (IsFolder(address, response)) {
      return absl::InvalidArgumentError(
          absl::StrCat(Printable(address), " is a folder or a web page, not a regular file"));
    }
    return NewWebObject(address, NewGet(address), response);
  }

 private:
  static bool IsFolder(const std::string& address, const HttpResponse& response) {
    return !LooksLikeFile(address) && EndsInSlash(response) && IsWebPage(response);
  }

  HttpRequest NewGet(const std::string& address) const {
    const size_t path = PathStart(address);
    HttpRequest get = {.url = address.substr(0, path) + EscapeUrlPath(address.substr(path))};
    const std::string whole = address + "/";
    if (!scope_.empty() && whole.starts_with(scope_) &&
        !absl::StrContains(UnescapeUrl(whole.substr(scope_.size() - 1)), "/../")) {
      get.url += query_;
      if (!authorization_.empty()) get.headers.emplace_back("Authorization", authorization_);
    }
    return get;
  }

  static absl::StatusOr<HttpResponse> Send(const std::string& address, const HttpRequest& get) {
    absl::StatusOr<HttpResponse> response = Fetch(get);
    if (response.ok()) return response;
    return Annotate(response.status(), absl::StrCat("cannot read ", Printable(address)));
  }

  absl::StatusOr<HttpResponse> Peek(const std::string& address, uint64_t bytes = 1) const {
    HttpRequest get = NewGet(address);
    get.range = absl::StrCat("0-", bytes - 1);
    get.max_body_bytes = kPeekBytes;
    get.cut_body = true;
    return Send(address, get);
  }

  // Adds the usual names that are there, and clears `all_denied` if one is not denied.
  absl::Status Probe(const std::string& base, std::vector<std::string>& names,
                     bool& all_denied) const {
    const std::vector<std::string> usual = UsualNames();
    std::vector<HttpResponse> responses(usual.size());
    WL_RETURN_IF_ERROR(ParallelFor(usual.size(), kProbeThreads, [&](size_t i) -> absl::Status {
      WL_ASSIGN_OR_RETURN(responses[i],
                          Peek(base + usual[i], usual[i] == "config.json" ? kPeekBytes : 1));
      return absl::OkStatus();
    }));
    for (size_t i = 0; i < usual.size(); ++i) {
      all_denied &= IsDenied(responses[i]);
      // Some sites answer every address with a page.
      if (Exists(responses[i]) && !IsWebPage(responses[i])) names.push_back(usual[i]);
    }
    // The config, which is last, may name weights of no usual name.
    if (std::string name; RE2::PartialMatch(responses.back().body, *kConfiguredName, &name) &&
                          std::ranges::count(names, name) == 0) {
      names.push_back(std::move(name));
    }
    std::ranges::sort(names);
    return absl::OkStatus();
  }

  // The secrets of the address that was given, and the folder in which they are used.
  std::string scope_;
  std::string query_;
  std::string authorization_;
};

// The secrets of `given`, its query and its user and password, go with the requests for what lies
// beside or under it.
std::unique_ptr<Storage> NewHttpStorage(const std::string& given) {
  return NewRemoteStorage(std::make_unique<WebStore>(given));
}

const DriverRegistration http_driver({"http", "https"}, NewHttpStorage);

}  // namespace
}  // namespace weightlift
