// Feeds a FilePass from the reads of a load, which end in any order.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <stop_token>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/cache/file_pass.h"

namespace weightlift {

// A FilePass over blocks that stay where they were read until their turn has come, so nothing is
// copied or fetched twice. The thread that offers the next block takes it in, and any that follow.
// Thread-safe.
class OrderedPass {
 public:
  // The constructor's arguments. The storage and the file outlive the pass.
  struct Options {
    Storage& storage;
    const File& file;
    // Called when the first bytes are there.
    std::function<FilePass()> begin;
    // Called with the pass once it has all bytes, to finish it.
    std::function<absl::Status(FilePass&)> finish;
  };

  explicit OrderedPass(Options options) : options_(std::move(options)) {}

  // Announces a block that will be offered. The pass itself reads what lies between that and the
  // last one announced.
  void Expect(Range range);

  // The memory stays as it is until HasTaken says so for the window's end.
  absl::Status Offer(Range window, Scatter bytes, const std::stop_token& stop);
  // Whether it has no more use for the blocks up to `end`. With `wait` it has none on return, since
  // `stop` ends the pass.
  absl::StatusOr<bool> HasTaken(uint64_t end, bool wait, const std::stop_token& stop);

  // For when an expected block will not come: the file stays unchecked.
  void Abandon();
  // Once all blocks are offered: takes in the rest of the file.
  absl::Status Complete(const std::stop_token& stop);

 private:
  // Takes in blocks and gaps for as long as the next is there.
  absl::Status Drain(std::unique_lock<std::mutex>& lock, const std::stop_token& stop);
  // Without the lock. A gap has no spans.
  absl::Status Take(Range range, uint64_t spans_begin, Scatter spans, const std::stop_token& stop);
  void End(const absl::Status& status);

  // An offered block, or with no spans a gap.
  struct Piece {
    uint64_t end = 0;
    std::vector<std::span<std::byte>> spans;
  };

  const Options options_;
  std::unique_ptr<FilePass> pass_;  // For the thread that drains.

  mutable std::mutex mutex_;
  std::condition_variable_any advanced_;
  std::multimap<uint64_t, Piece> pieces_;  // By their first byte.
  uint64_t expected_ = 0;
  uint64_t taken_ = 0;
  bool draining_ = false;
  bool in_block_ = false;  // An offered block's memory is being read.
  bool ended_ = false;
  absl::Status error_;
};

}  // namespace weightlift
