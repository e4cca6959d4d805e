// What is done with a whole file's bytes, from front to back: they are checked, and perhaps cached.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <stop_token>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "base/range.h"
#include "loader/cache/cache_writer.h"
#include "loader/cache/hasher.h"
#include "loader/storage/storage.h"

namespace weightlift {

// One pass over a file, which outlives it. For one thread at a time.
class FilePass {
 public:
  // `hash` may be empty. `writer` is null, or has been started.
  FilePass(const File& file, PublishedHash hash, std::unique_ptr<CacheWriter> writer = nullptr);

  const File& file() const { return file_; }

  // Takes in what the writer's file has already. Returns where to go on.
  absl::StatusOr<uint64_t> Resume();
  void Add(std::span<const std::byte> bytes);
  // Once all bytes are added. DATA_LOSS unless they have the hash. Only then are they cached.
  absl::Status Finish();

  // The pass goes on, and only checks.
  void GiveUpCaching(absl::Status why);
  const absl::Status& cache_error() const { return cache_error_; }

 private:
  absl::Status Mismatch(const std::string& found) const;
  absl::Status Keep(const PublishedHash& found);

  const File& file_;
  const PublishedHash hash_;
  Hasher hasher_;
  std::unique_ptr<CacheWriter> writer_;
  absl::Status cache_error_;
};

// Gives `take` the bytes of `range` in order, with several reads in flight.
absl::Status ReadInOrder(Storage& storage, const File& file, Range range,
                         const std::stop_token& stop,
                         absl::FunctionRef<absl::Status(std::span<const std::byte>)> take);

// Reads a whole file and checks it. `on_bytes` hears of each piece.
absl::Status CheckWholeFile(Storage& storage, const File& file, const PublishedHash& hash,
                            const std::stop_token& stop,
                            absl::FunctionRef<void(uint64_t)> on_bytes);

}  // namespace weightlift
