// Checks the files of a load against their published hashes, and caches them, on the way.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <stop_token>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "loader/cache/ordered_pass.h"
#include "loader/pipeline/weights.h"
#include "weightlift/internal/exchange.pb.h"

namespace weightlift {

// One host's checks for one load. A file is checked if the host reads all of it, or nearly.
// Thread-safe. The files that it is given outlive it.
class FileChecks {
 public:
  // What the load asks for.
  struct Options {
    bool verify = true;
    bool cache = false;
    // If set, its files' recorded hashes count.
    std::shared_ptr<const Manifest> manifest;
  };

  FileChecks(std::shared_ptr<Storage> storage, Options options)
      : storage_(std::move(storage)), options_(std::move(options)) {}

  // For a pass of the pipeline. Remote files get an OrderedPass. Local ones are hashed side by side
  // by threads of their own, since one hash is far slower than the page cache or a good disk.
  // `progress` outlives the checks.
  absl::Status Begin(const Weights& weights, std::span<const std::unique_ptr<File>> files,
                     Progress& progress);
  // Whether those threads read files too, so that the load had better fill the page cache.
  bool reads_beside() const { return thread_.joinable(); }
  // After the pipeline: waits for every verdict.
  absl::Status Finish(const std::stop_token& stop);

  // For an exchange: notes that the host reads some of a file. With `whole` that is part of a
  // read of all of it in order, and the file gets an OrderedPass if it needs one.
  void NoteRead(uint32_t index, const File& file, bool whole);

  // Null if the file has none.
  OrderedPass* PassOf(uint32_t index) const;

  internal::FileOutcomes Outcomes() const;

 private:
  // One file that the host reads.
  struct Entry {
    const File* file = nullptr;
    PublishedHash hash;
    bool checked = false;
    // Some of it has been fetched outside its pass.
    bool fetched_again = false;
    bool uncached = false;
    std::unique_ptr<OrderedPass> pass;
  };

  // These three need the mutex.
  Entry& Add(uint32_t index, const File& file);
  bool NeedsPass(const Entry& entry) const;
  void AddPass(Entry& entry);

  FilePass BeginPass(const Entry& entry);
  absl::StatusOr<std::unique_ptr<CacheWriter>> NewWriter(const File& file) const;
  absl::Status FinishPass(Entry& entry, FilePass& pass);
  absl::Status CheckLocal(const std::vector<Entry*>& entries, Progress& progress,
                          const std::stop_token& stop);

  const std::shared_ptr<Storage> storage_;
  const Options options_;

  mutable std::mutex mutex_;
  std::map<uint32_t, Entry> entries_;
  absl::Status cache_error_;

  absl::Status local_verdict_;
  std::jthread thread_;  // Last: it uses all of the above.
};

}  // namespace weightlift
