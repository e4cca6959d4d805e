// Files and folders, made of the flat keys of buckets.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/storage/cloud/renewing.h"
#include "loader/storage/http/object_store.h"

namespace weightlift {

// The parsed address of an object or a prefix in a bucket.
struct BucketKey {
  // The address as it was given, printable in a message.
  std::string shown;
  std::string bucket;
  std::string key;
};

// As in a path, a "." between slashes means nothing. A ".." is refused: a proxy may resolve it.
absl::StatusOr<BucketKey> ParseBucketAddress(std::string_view address);

// One page of a bucket's listing.
struct KeyPage {
  // Whole keys, and prefixes up to and with their next slash.
  std::vector<std::string> keys;
  // The token of the next page. Empty on the last.
  std::string next;
};

// The API of a cloud's object store: look up an object, or list a prefix. Thread-safe. Errors begin
// with BucketKey::shown.
class BucketApi {
 public:
  virtual ~BucketApi() = default;

  // The object's current version. The key is not empty.
  virtual absl::StatusOr<std::shared_ptr<const RemoteObject>> Look(const BucketKey& object) = 0;

  // Up to `most` entries that begin with the prefix's key. NOT_FOUND only if the bucket is missing.
  virtual absl::StatusOr<KeyPage> ListPage(const BucketKey& prefix, const std::string& token,
                                           int most) = 0;

  // Whether requests are anonymous for now because a metadata service has not answered. A call that
  // is denied then asks that service once more.
  virtual bool AwaitsCredentials() = 0;
};

// A folder of more names is refused. The second limit is for one written with a final slash, as
// FindPlace writes the folder around a named file: it can do without that listing, and a file at
// the top of a huge bucket should not wait for it.
inline constexpr size_t kMaxFolderNames = 100'000;
inline constexpr size_t kMaxSiblingNames = 5'000;

std::unique_ptr<ObjectStore> NewBucketStore(std::shared_ptr<BucketApi> api);

// Errors that read the same for every cloud. `answer` is from DescribeAnswer.
absl::Status NoSuchObject(const BucketKey& where);
absl::Status NoSuchBucket(const BucketKey& where);
absl::Status NoPermission(const BucketKey& where, const Credential& used, std::string_view answer);
absl::Status BadCredentials(const BucketKey& where, const Credential& used,
                            std::string_view answer);
absl::Status UnexpectedAnswer(const BucketKey& where, int status, std::string_view answer);

// Makes a denial UNAVAILABLE, for a request that had no credentials only because a metadata service
// did not answer. Any other status stays as it is.
absl::Status DenialAsTransient(const absl::Status& status);

}  // namespace weightlift
