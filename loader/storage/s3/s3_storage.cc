#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <optional>
#include <pugixml.hpp>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "loader/checkpoint/messages.h"
#include "loader/storage/cloud/bucket_store.h"
#include "loader/storage/cloud/issuers.h"
#include "loader/storage/http/range_check.h"
#include "loader/storage/http/url.h"
#include "loader/storage/registry.h"
#include "loader/storage/s3/aws_chain.h"
#include "loader/storage/s3/aws_errors.h"
#include "loader/storage/s3/s3_client.h"

namespace weightlift {
namespace {

// AWS keys, and the settings that were read with them.
struct S3Access : AwsKeys {
  AwsSettings settings;
};

// What an error response of S3 says.
struct S3Fault {
  std::string code;
  // Where the bucket is, if the server refuses and says so.
  std::string region;
  // Whether the error is one that a request to the wrong region gets.
  bool misdirected = false;

  explicit S3Fault(const HttpResponse& response) {
    if (response.status < 300) return;
    pugi::xml_document xml;
    xml.load_buffer(response.body.data(), response.body.size());
    code = xml.child("Error").child_value("Code");
    if (response.status > 400) return;
    region = response.Header("x-amz-bucket-region");
    if (region.empty()) region = xml.child("Error").child_value("Region");
    if (!IsRegionName(region)) region.clear();
    misdirected = response.status == 301 || response.status == 302 || response.status == 307 ||
                  code == "AuthorizationHeaderMalformed" ||
                  code == "IllegalLocationConstraintException";
  }

  bool blames_keys() const {
    constexpr auto kCodes = std::to_array<std::string_view>(
        {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken",
         "InvalidTokenId", "TokenRefreshRequired", "InvalidSecurity"});
    return std::ranges::count(kCodes, code) > 0;
  }
};

// Listings encode keys as forms do, since XML cannot hold every character.
std::string DecodeKey(std::string_view text) {
  return UnescapeUrl(absl::StrReplaceAll(text, {{"+", " "}}));
}

// The checksum of the whole object. One that is made of its parts' checksums is of no use.
PublishedHash ChecksumOf(const HttpResponse& head) {
  using enum HashAlgorithm;
  if (head.Header("x-amz-checksum-type") == "COMPOSITE") return {};
  for (const HashAlgorithm algorithm : {kCrc64Nvme, kCrc32c, kCrc32, kSha256, kSha1}) {
    const std::string value = head.Header(absl::StrCat("x-amz-checksum-", NameOf(algorithm)));
    if (!value.empty()) return PublishedHash::FromBase64(algorithm, value);
  }
  return {};
}

// The BucketApi of S3 and of stores that are compatible with it.
class S3Api final : public BucketApi, public S3Client, public std::enable_shared_from_this<S3Api> {
 public:
  absl::StatusOr<std::shared_ptr<const RemoteObject>> Look(const BucketKey& object) override {
    WL_ASSIGN_OR_RETURN(const HttpResponse response,
                        Call(object, {.method = "HEAD",
                                      .url = PathOf(object),
                                      .headers = {{"x-amz-checksum-mode", "ENABLED"}}}));
    WL_RETURN_IF_ERROR(Annotate(CheckNotEncoded(response), object.shown));
    RemoteObject::Facts facts = {.version = response.Header("etag"),
                                 .etag = response.Header("etag"),
                                 .hash = ChecksumOf(response)};
    if (!absl::SimpleAtoi(response.Header("content-length"), &facts.size) || facts.etag.empty()) {
      return UnexpectedAnswer(object, response.status, "no size or no ETag");
    }
    return std::make_shared<Object>(std::move(facts), shared_from_this(), object);
  }

  absl::StatusOr<KeyPage> ListPage(const BucketKey& prefix, const std::string& token,
                                   int most) override {
    const std::string query = EncodeForm({{"continuation-token", token},
                                          {"delimiter", "/"},
                                          {"encoding-type", "url"},
                                          {"list-type", "2"},
                                          {"max-keys", absl::StrCat(most)},
                                          {"prefix", prefix.key}});
    WL_ASSIGN_OR_RETURN(const HttpResponse response, Call(prefix, {.url = "/?" + query}));
    pugi::xml_document xml;
    const bool parsed = xml.load_buffer(response.body.data(), response.body.size(),
                                        pugi::parse_default | pugi::parse_ws_pcdata_single);
    const pugi::xml_node root = xml.child("ListBucketResult");
    const bool more = root.child("IsTruncated").text().as_bool();
    KeyPage page = {.next = more ? root.child_value("NextContinuationToken") : ""};
    if (!parsed || !root || (more && page.next.empty())) {
      return UnexpectedAnswer(prefix, response.status, "not a listing by ListObjectsV2");
    }
    const bool encoded = std::string_view(root.child_value("EncodingType")) == "url";
    for (const auto& [entry, field] :
         {std::pair("Contents", "Key"), {"CommonPrefixes", "Prefix"}}) {
      for (const pugi::xml_node node : root.children(entry)) {
        page.keys.push_back(encoded ? DecodeKey(node.child_value(field)) : node.child_value(field));
      }
    }
    return page;
  }

  // With at most one change of region and one of keys.
  absl::StatusOr<HttpResponse> Call(const BucketKey& where, const HttpRequest& change) override {
    absl::StatusOr<Held> held = access_.Get();
    bool moved = false;
    bool renewed = false;
    while (held.ok()) {
      const Held access = *held;
      const std::string region = RegionOf(*access, where.bucket);
      absl::StatusOr<HttpResponse> response =
          Send(NewRequest(*access, where, change.url, region), change);
      if (!response.ok()) return Annotate(response.status(), where.shown);
      if (response->status == 200 || response->status == 204) return response;
      const S3Fault fault(*response);
      WL_ASSIGN_OR_RETURN(const std::string home, RegionAfter(fault, *access, where));
      if (!home.empty() && home != region && !std::exchange(moved, true)) {
        const std::scoped_lock lock(mutex_);
        regions_[where.bucket] = home;
        continue;
      }
      // A mere denial is worth a look at the files, but not a call to an issuer.
      if ((fault.blames_keys() || (response->status == 403 && !access->temporary())) &&
          !std::exchange(renewed, true)) {
        held = access_.Replace(access);
        if (!held.ok() || !(*held)->SameAs(*access)) continue;
      }
      return Failure(*access, where, *response);
    }
    return Annotate(held.status(), where.shown);
  }

  bool AwaitsCredentials() override {
    const Held access = access_.latest();
    return access != nullptr && access->unanswered;
  }

 private:
  using Held = Renewing<S3Access>::Held;

  // One version of an S3 object, identified by its ETag.
  class Object final : public RemoteObject {
   public:
    Object(Facts facts, std::shared_ptr<S3Api> api, BucketKey where)
        : RemoteObject(std::move(facts)), api_(std::move(api)), where_(std::move(where)) {}

    absl::StatusOr<HttpRequest> NewGet(bool refused) const override {
      const absl::StatusOr<Held> access =
          refused ? api_->access_.Replace(nullptr) : api_->access_.Get();
      if (!access.ok()) return Annotate(access.status(), where_.shown);
      HttpRequest request = api_->NewRequest(**access, where_, PathOf(where_));
      request.headers.emplace_back("If-Match", facts().etag);
      return request;
    }

    absl::Status Explain(const HttpResponse& response) const override {
      const Held access = api_->access_.latest();
      const absl::Status failure = Failure(*access, where_, response);
      return access->unanswered ? DenialAsTransient(failure) : failure;
    }

   private:
    const std::shared_ptr<S3Api> api_;
    const BucketKey where_;
  };

  static std::string PathOf(const BucketKey& object) {
    return "/" + PercentEncode(object.key, true);
  }

  static absl::Status Failure(const S3Access& access, const BucketKey& where,
                              const HttpResponse& response) {
    const S3Fault fault(response);
    const std::string answer = DescribeAnswer(response, fault.code);
    if (fault.misdirected && !fault.region.empty()) {
      return Refusal(where.shown, ": the bucket is in ", fault.region,
                     ", which the endpoint does not serve (", answer,
                     "); set AWS_ENDPOINT_URL_S3 to that region's endpoint");
    }
    if (fault.code == "NoSuchBucket") return NoSuchBucket(where);
    if (response.status == 404) return NoSuchObject(where);
    if (fault.code == "RequestTimeTooSkewed") {
      return absl::PermissionDeniedError(
          absl::StrCat(where.shown, ": this machine's clock is too far from the server's (", answer,
                       "); set it right"));
    }
    if (fault.code == "XAmzContentSHA256Mismatch") {
      return absl::DataLossError(where.shown +
                                 ": the bytes were garbled on their way, and fail their SHA256");
    }
    if (fault.code == "InvalidObjectState") {
      return Refusal(where.shown, " is archived (", answer, "); restore it first");
    }
    if (fault.blames_keys() && !access.anonymous()) return BadCredentials(where, access, answer);
    if (response.status == 401 || response.status == 403)
      return NoPermission(where, access, answer);
    return UnexpectedAnswer(where, response.status, answer);
  }

  absl::StatusOr<S3Access> Obtain() {
    if (!variables_) variables_ = Variables::OfThisProcess();
    WL_ASSIGN_OR_RETURN(AwsSettings settings, AwsSettings::Read(*variables_));
    WL_ASSIGN_OR_RETURN(AwsKeys keys, FindAwsKeys(settings));
    return S3Access{std::move(keys), std::move(settings)};
  }

  // The configured region is only a first guess, as one process may read buckets in several.
  std::string RegionOf(const S3Access& access, const std::string& bucket) {
    const std::scoped_lock lock(mutex_);
    if (const auto found = regions_.find(bucket); found != regions_.end()) return found->second;
    return access.settings.region().empty() ? "us-east-1" : access.settings.region();
  }

  // The bucket's region by what `fault` says, or else by a HEAD of the bucket, whose answer names
  // it even if it is a denial. Empty if the fault is not about regions, or none is named.
  absl::StatusOr<std::string> RegionAfter(const S3Fault& fault, const S3Access& access,
                                          const BucketKey& where) {
    if (!fault.region.empty() || !fault.misdirected) return fault.region;
    HttpRequest request = NewRequest(access, where, "/");
    request.method = "HEAD";
    const absl::StatusOr<HttpResponse> response = Fetch(request);
    if (!response.ok()) return Annotate(response.status(), where.shown);
    const std::string region = response->Header("x-amz-bucket-region");
    return IsRegionName(region) ? region : "";
  }

  HttpRequest NewRequest(const S3Access& access, const BucketKey& where, const std::string& target,
                         std::string region = "") {
    if (region.empty()) region = RegionOf(access, where.bucket);
    // AWS redirects only to another region, which needs another signature.
    HttpRequest request = {.url = access.settings.BucketUrl(where.bucket, region) + target,
                           .follow_redirects = access.settings.has_s3_endpoint(),
                           .to_store = true,
                           .ca_file = access.settings.ca_file(),
                           .transient_code = TransientAwsCode};
    access.Sign(request, region, "s3");
    return request;
  }

  // The refusal of a HEAD has no body, so a GET is made to learn its reason.
  static absl::StatusOr<HttpResponse> Send(HttpRequest request, const HttpRequest& change) {
    request.method = change.method;
    request.headers.insert(request.headers.end(), change.headers.begin(), change.headers.end());
    request.body = change.body;
    WL_ASSIGN_OR_RETURN(HttpResponse response, Fetch(request));
    if (change.method != "HEAD" || response.status == 200 || response.status == 404)
      return response;
    HttpRequest get = request;
    get.method = "GET";
    get.headers.emplace_back("Range", "bytes=0-0");
    const absl::StatusOr<HttpResponse> told = Fetch(get);
    if (absl::IsUnavailable(told.status())) return told.status();
    if (!told.ok()) return response;
    if (told->status < 300) return Fetch(request);  // The fault has passed.
    response.body = told->body;
    return response;
  }

  // Only for Obtain, which one thread runs at a time.
  std::optional<Variables> variables_;
  Renewing<S3Access> access_{[this] { return Obtain(); }};
  std::mutex mutex_;
  // The regions that were discovered, by bucket.
  std::map<std::string, std::string> regions_;
};

// s3://bucket/key.
std::unique_ptr<Storage> NewS3Storage(const std::string& /*given*/) {
  return NewRemoteStorage(NewBucketStore(std::make_shared<S3Api>()));
}

const DriverRegistration s3_driver({"s3"}, NewS3Storage);

}  // namespace

std::shared_ptr<S3Client> NewS3Client() { return std::make_shared<S3Api>(); }

}  // namespace weightlift
