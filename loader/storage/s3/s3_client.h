#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "loader/storage/cloud/bucket_store.h"
#include "loader/storage/http/http.h"

namespace weightlift {

// Signed requests to S3, with this process's credentials and the bucket's region. Thread-safe.
class S3Client {
 public:
  virtual ~S3Client() = default;

  // `change` has the method, the headers, the body, and as its URL what follows the bucket's. Any
  // response but a success is an error.
  virtual absl::StatusOr<HttpResponse> Call(const BucketKey& where, const HttpRequest& change) = 0;
};

std::shared_ptr<S3Client> NewS3Client();

}  // namespace weightlift
