#include <optional>
#include <utility>

#include "absl/strings/numbers.h"
#include "base/json_tree.h"
#include "base/status.h"
#include "loader/checkpoint/messages.h"
#include "loader/storage/cloud/bucket_store.h"
#include "loader/storage/cloud/issuers.h"
#include "loader/storage/gcs/google_credentials.h"
#include "loader/storage/http/range_check.h"
#include "loader/storage/registry.h"

namespace weightlift {
namespace {

// A Google token, and the root of the Cloud Storage API that it is used with.
struct GcsAccess : GoogleToken {
  std::string api;

  // `target` follows the address of the bucket's objects.
  HttpRequest NewRequest(const BucketKey& where, std::string_view target) const {
    HttpRequest request = {.url = absl::StrCat(api, "/b/", where.bucket, "/o", target),
                           .to_store = true};
    if (anonymous()) return request;
    request.headers.emplace_back("Authorization", "Bearer " + token);
    if (!quota_project.empty()) request.headers.emplace_back("x-goog-user-project", quota_project);
    return request;
  }

  absl::Status Failure(const BucketKey& where, const HttpResponse& response) const {
    const JsonTree json = ParseJsonTree(response.body).value_or(JsonTree());
    const std::string answer =
        DescribeAnswer(response, json["error"]["errors"]["0"]["reason"].text);
    if (response.status == 401 && !anonymous()) return BadCredentials(where, *this, answer);
    if (response.status == 401 || response.status == 403) return NoPermission(where, *this, answer);
    return UnexpectedAnswer(where, response.status, answer);
  }
};

// The BucketApi of Google Cloud Storage, over its JSON API.
class GcsApi final : public BucketApi, public std::enable_shared_from_this<GcsApi> {
 public:
  absl::StatusOr<std::shared_ptr<const RemoteObject>> Look(const BucketKey& object) override {
    WL_ASSIGN_OR_RETURN(const JsonTree json, Call(object, PathOf(object), NoSuchObject));
    // Cloud Storage unpacks such an object for every request, and ignores its range.
    const HttpResponse stored = {.headers = {{"content-encoding", json["contentEncoding"].text}}};
    WL_RETURN_IF_ERROR(Annotate(CheckNotEncoded(stored), object.shown));
    RemoteObject::Facts facts;
    uint64_t generation = 0;
    if (!absl::SimpleAtoi(json["size"].text, &facts.size) ||
        !absl::SimpleAtoi(json["generation"].text, &generation)) {
      return UnexpectedAnswer(object, 200, "no size or no generation");
    }
    facts.version = absl::StrCat(generation);
    facts.hash = PublishedHash::FromBase64(HashAlgorithm::kCrc32c, json["crc32c"].text);
    return std::make_shared<Object>(std::move(facts), shared_from_this(), object);
  }

  absl::StatusOr<KeyPage> ListPage(const BucketKey& prefix, const std::string& token,
                                   int most) override {
    const std::string query = EncodeForm({{"delimiter", "/"},
                                          {"fields", "items(name),prefixes,nextPageToken"},
                                          {"maxResults", absl::StrCat(most)},
                                          {"pageToken", token},
                                          {"prefix", prefix.key}});
    WL_ASSIGN_OR_RETURN(const JsonTree json, Call(prefix, "?" + query, NoSuchBucket));
    KeyPage page = {.next = json["nextPageToken"].text};
    for (const JsonTree& item : json["items"].items) page.keys.push_back(item["name"].text);
    for (const JsonTree& item : json["prefixes"].items) page.keys.push_back(item.text);
    return page;
  }

  bool AwaitsCredentials() override {
    const Held access = access_.latest();
    return access != nullptr && access->unanswered;
  }

 private:
  using Held = Renewing<GcsAccess>::Held;

  // One generation of an object in Cloud Storage.
  class Object final : public RemoteObject {
   public:
    Object(Facts facts, std::shared_ptr<GcsApi> api, BucketKey where)
        : RemoteObject(std::move(facts)), api_(std::move(api)), where_(std::move(where)) {}

    absl::StatusOr<HttpRequest> NewGet(bool refused) const override {
      const absl::StatusOr<Held> access =
          refused ? api_->access_.Replace(nullptr) : api_->access_.Get();
      if (!access.ok()) return Annotate(access.status(), where_.shown);
      return (*access)->NewRequest(
          where_, absl::StrCat(PathOf(where_), "?alt=media&ifGenerationMatch=", facts().version));
    }

    absl::Status Explain(const HttpResponse& response) const override {
      const Held access = api_->access_.latest();
      const absl::Status failure = access->Failure(where_, response);
      return access->unanswered ? DenialAsTransient(failure) : failure;
    }

   private:
    const std::shared_ptr<GcsApi> api_;
    const BucketKey where_;
  };

  static std::string PathOf(const BucketKey& object) {
    return "/" + PercentEncode(object.key, false);
  }

  absl::StatusOr<GcsAccess> Obtain() {
    if (!variables_) variables_ = Variables::OfThisProcess();
    WL_ASSIGN_OR_RETURN(std::string api, GcsApiUrl(*variables_));
    WL_ASSIGN_OR_RETURN(GoogleToken token, FindGoogleToken(*variables_));
    return GcsAccess{std::move(token), std::move(api)};
  }

  // GETs a JSON document, renewing the token at most once. `missing` makes the error for a 404.
  absl::StatusOr<JsonTree> Call(const BucketKey& where, const std::string& target,
                                absl::Status (*missing)(const BucketKey&)) {
    absl::StatusOr<Held> held = access_.Get();
    bool renewed = false;
    while (held.ok()) {
      const Held access = *held;
      const absl::StatusOr<HttpResponse> response = Fetch(access->NewRequest(where, target));
      if (!response.ok()) return Annotate(response.status(), where.shown);
      if (response->status == 200) {
        absl::StatusOr<JsonTree> json = ParseJsonTree(response->body);
        if (json.ok()) return json;
        return UnexpectedAnswer(where, response->status, json.status().message());
      }
      if (response->status == 404) return missing(where);
      if ((response->status == 401 || (response->status == 403 && access->unanswered)) &&
          !std::exchange(renewed, true)) {
        held = access_.Replace(access);
        if (!held.ok() || (*held)->token != access->token) continue;
      }
      return access->Failure(where, *response);
    }
    return Annotate(held.status(), where.shown);
  }

  // Only for Obtain, which one thread runs at a time.
  std::optional<Variables> variables_;
  Renewing<GcsAccess> access_{[this] { return Obtain(); }};
};

// gs://bucket/name.
std::unique_ptr<Storage> NewGcsStorage(const std::string& /*given*/) {
  return NewRemoteStorage(NewBucketStore(std::make_shared<GcsApi>()));
}

const DriverRegistration gcs_driver({"gs"}, NewGcsStorage);

}  // namespace
}  // namespace weightlift
