#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>

#include "base/descriptor.h"
#include "loader/storage/local/cache_probe.h"

namespace weightlift {

// The descriptors of a local file while it is open: one for the page cache and, on demand, one for
// direct I/O. A read in flight shares just the one that it uses. Thread-safe.
class FileHandle {
 public:
  using Shared = std::shared_ptr<const Descriptor>;

  // A descriptor for direct I/O, or else null and the errno of the refusal.
  struct Direct {
    Shared descriptor;
    int error = 0;
  };

  FileHandle(Descriptor fd, uint64_t file_bytes);

  int fd() const { return buffered_->get(); }
  const Shared& buffered() const { return buffered_; }

  // These two are set up on first use, since a scan needs neither.
  const Direct& direct() const;
  const CacheProbe& probe() const;

 private:
  const Shared buffered_;
  const uint64_t file_bytes_;
  mutable std::once_flag direct_once_;
  mutable Direct direct_;
  mutable std::once_flag probe_once_;
  mutable std::optional<CacheProbe> probe_;
};

}  // namespace weightlift
