// Where checkpoints come from. Every error names the path.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/fallbacks.h"
#include "loader/storage/cache_place.h"
#include "loader/storage/published_hash.h"

namespace weightlift {

// The memory that one read fills, in order.
using Scatter = std::span<const std::span<std::byte>>;

// The most spans in one Scatter.
inline constexpr size_t kMaxScatter = 1024;

// The fastest way to read a range.
enum class Route : uint8_t {
  kCached,    // It is in memory: File::Read copies it without waiting.
  kDirect,    // Through a ReadQueue, past the page cache. Offset and spans are whole pages.
  kBuffered,  // Through a ReadQueue, with any alignment.
};

// An open file. Thread-safe.
class File {
 public:
  virtual ~File() = default;

  virtual const std::string& path() const = 0;

  // Where the open file itself lies, with no links, whatever `path` leads to by now.
  virtual absl::StatusOr<std::string> RealPath() const { return path(); }

  // The file's size when it was opened.
  virtual uint64_t size() const = 0;

  // Files with equal identities are the same version of the same file, whichever process or
  // machine opened them. Unequal identities say nothing.
  virtual const std::string& identity() const = 0;

  // Changes whenever the file at this path does, on any machine that sees it. Empty if unknown.
  virtual std::string stamp() const { return ""; }

  // Whether the file lies on tmpfs, where a store through a mapping may leave its stamp as it was.
  virtual bool in_memory() const { return false; }

  // Whether the file lies on storage that other machines use too, so that their reads add up there.
  virtual bool shared() const { return false; }

  // Whether each read is a request to a server, so that reads should be large and many at once.
  // If the server names its version, `identity` is then its path, a newline and that, and no read
  // gets bytes of another version. If not, no other process has the same identity for it.
  virtual bool remote() const { return false; }

  // The file on a mounted file system that has its bytes: itself, or a copy in a cache. Null if
  // they come from a server.
  virtual const File* local_copy() const { return remote() ? nullptr : this; }

  // An estimate of how much of the file is in this machine's memory, from 0 to 1.
  virtual double CachedShare() const { return 0; }

  // Fills all of `into`. DATA_LOSS if the file ends first or cannot be read.
  virtual absl::Status Read(uint64_t offset, Scatter into) const = 0;

  absl::Status ReadInto(uint64_t offset, std::span<std::byte> into) const {
    return Read(offset, {&into, 1});
  }

  virtual Route RouteFor(uint64_t offset, uint64_t bytes, Fallbacks& fallbacks) const = 0;

  // DATA_LOSS if the file may have been written to since it was opened.
  virtual absl::Status CheckUnchanged() const = 0;
};

// A queue of asynchronous reads. For one thread. Destruction waits for the reads in flight.
class ReadQueue {
 public:
  virtual ~ReadQueue() = default;

  // Starts to fill `into` from a file of the same Storage. `tag` is below the queue's depth and not
  // in flight. The file and the memory outlive the read. A direct read may run past the file's
  // size to the end of that page.
  virtual absl::Status Submit(int tag, const File& file, Route route, uint64_t offset,
                              Scatter into) = 0;

  // Waits for a read, of which at least one is in flight, and returns its tag. Errors are those of
  // File::Read; after one, the queue is only good for destruction.
  virtual absl::StatusOr<int> Wait() = 0;

  // Makes Wait fail from now on, where the reads in flight can be cancelled. Thread-safe.
  virtual void Abort() {}
};

enum class EntryKind : uint8_t { kFile, kFolder };

// A source of files and folders: a file system, an object store or a web server. Thread-safe. Links
// are followed.
class Storage {
 public:
  virtual ~Storage() = default;

  // The path that will go on meaning what `path` means now: a branch becomes its commit.
  virtual absl::StatusOr<std::string> ResolveVersion(const std::string& path) { return path; }

  // NOT_FOUND (also for a link to nothing, and says so), PERMISSION_DENIED, or INVALID_ARGUMENT
  // for what is neither file nor folder.
  virtual absl::StatusOr<EntryKind> Stat(const std::string& path) = 0;

  // The names in a folder, sorted.
  virtual absl::StatusOr<std::vector<std::string>> List(const std::string& folder) = 0;

  // Errors as Stat; INVALID_ARGUMENT for a folder.
  virtual absl::StatusOr<std::unique_ptr<File>> Open(const std::string& path) = 0;

  // `fallbacks` outlives the queue.
  virtual std::unique_ptr<ReadQueue> NewQueue(int depth, Fallbacks& fallbacks) = 0;

  // These two take a file that this storage has opened.
  virtual PublishedHash HashOf(const File& /*file*/) { return {}; }
  // An error if it can have no copy in the local cache.
  virtual absl::StatusOr<CachePlace> PlaceInCache(const File& /*file*/) {
    return absl::UnimplementedError("only a file at an address can be cached");
  }

  // Records in the local cache that `named` stands for `resolved`. An earlier record stays, but
  // with `replace`.
  virtual absl::Status NoteFetched(const std::string& /*named*/, const std::string& /*resolved*/,
                                   bool /*replace*/) {
    return absl::OkStatus();
  }
};

}  // namespace weightlift
