// What differs between object stores. NewRemoteStorage makes a Storage of each.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/storage/http/http.h"
#include "loader/storage/storage.h"

namespace weightlift {

// One version of an object. Thread-safe, and it may outlive its store.
class RemoteObject {
 public:
  // The object's metadata, against which every response is checked.
  struct Facts {
    uint64_t size = 0;
    // Its ETag, generation or hash. Empty only if the server tells nothing of the kind.
    std::string version;
    // If not empty, the ETag that every response with its bytes must have.
    std::string etag;
    // The same for Last-Modified.
    std::string last_modified;
    // Whether to expect a redirect, so that one request finds the target for all.
    bool redirects = false;
    PublishedHash hash;
  };

  explicit RemoteObject(Facts facts) : facts_(std::move(facts)) {}
  virtual ~RemoteObject() = default;

  const Facts& facts() const { return facts_; }

  // A GET of the whole object, with current credentials and a condition that another version would
  // fail with 412. It is called for each request, and may block to renew the credentials. `refused`
  // says that the last ones got a 400, 401 or 403, and so may have expired.
  virtual absl::StatusOr<HttpRequest> NewGet(bool refused) const = 0;

  // The error for a response that no retry will mend, other than 412.
  virtual absl::Status Explain(const HttpResponse& response) const = 0;

 private:
  Facts facts_;
};

// The namespace of a remote store: it lists folders and finds objects. Thread-safe. Addresses are
// whole, as in "s3://bucket/key", and name the object in every error. Errors are those of Storage.
class ObjectStore {
 public:
  virtual ~ObjectStore() = default;

  virtual absl::StatusOr<EntryKind> Stat(const std::string& address) = 0;
  // The names in a folder, sorted. `folder` may end in a slash.
  virtual absl::StatusOr<std::vector<std::string>> List(const std::string& folder) = 0;
  // The object's current version.
  virtual absl::StatusOr<std::shared_ptr<const RemoteObject>> Find(const std::string& address) = 0;
};

// A Storage over `store`. Its files are remote(), and are read by many range requests at once.
std::unique_ptr<Storage> NewRemoteStorage(std::unique_ptr<ObjectStore> store);

}  // namespace weightlift
