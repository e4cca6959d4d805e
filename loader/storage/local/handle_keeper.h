// Keeps the descriptors of local files within the process's limit, however many files a load has.
#pragma once

#include <memory>
#include <mutex>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "loader/storage/local/file_handle.h"

namespace weightlift {

// The owner of one file's FileHandle. While the process has descriptors to spare, the handle stays
// open for as long as the keeper lives. Otherwise it stays open only while it is in use or among
// the last few that the process opened, and is opened again when needed. Thread-safe.
class HandleKeeper {
 public:
  using Handle = std::shared_ptr<const FileHandle>;

  explicit HandleKeeper(const Handle& first);
  HandleKeeper(const HandleKeeper&) = delete;
  HandleKeeper& operator=(const HandleKeeper&) = delete;
  ~HandleKeeper();

  // Whether the first handle stays open, so that Get never calls `reopen`.
  bool stays_open() const { return kept_ != nullptr; }

  absl::StatusOr<Handle> Get(absl::FunctionRef<absl::StatusOr<Handle>()> reopen) const;

 private:
  Handle kept_;
  mutable std::mutex mutex_;
  mutable std::weak_ptr<const FileHandle> latest_;
};

}  // namespace weightlift
