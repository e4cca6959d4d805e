// A checkpoint's tensors one by one, each in memory of its own, loaded ahead of their use.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <stop_token>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "loader/pipeline/staging_ring.h"
#include "loader/plan/block_stream.h"
#include "python/engine/local_load.h"

namespace weightlift {

// A few readers, each with one staging slot, take the blocks of the tensors that are due, in order.
// Thread-safe. Destruction waits for the blocks in flight.
class TensorStream {
 public:
  // The first `prefetch` tensors start at once. RESOURCE_EXHAUSTED if at some point they and one
  // more would not fit.
  static absl::StatusOr<std::unique_ptr<TensorStream>> Start(std::unique_ptr<LocalLoad> load,
                                                             uint64_t prefetch);

  TensorStream(const TensorStream&) = delete;
  TensorStream& operator=(const TensorStream&) = delete;
  ~TensorStream();

  // The next tensor by device, or nothing if it is not there within `timeout`. It is whole, and
  // its files were unchanged after its last read. OUT_OF_RANGE after the last.
  std::optional<absl::StatusOr<LocalLoad::Loaded>> Next(absl::Duration timeout);

  const Fallbacks& fallbacks() const { return load_->fallbacks; }

 private:
  // A tensor that has its memory, and has not been handed over.
  struct Coming {
    uint32_t target = 0;
    std::vector<HeldBytes> replicas;
    std::vector<Address> addresses;
    // How far its blocks have been given out.
    size_t source = 0;
    uint64_t offset = 0;
    uint64_t bytes_left = 0;  // As stored.
    bool overflowed = false;
    bool whole = false;
  };

  struct Chore {
    Coming* tensor = nullptr;
    Block block;
  };

  class Reader;

  TensorStream(std::unique_ptr<LocalLoad> load, uint64_t prefetch);

  absl::Status StartReaders();
  uint64_t LargestWindow() const;
  absl::Status Work(size_t slot, const std::stop_token& stop);
  // Waits for one. Nothing when the reader is to end.
  absl::StatusOr<std::optional<Chore>> TakeChore(const std::stop_token& stop);
  absl::Status Finish(Coming& tensor, uint64_t bytes, bool overflowed);

  // These need the lock.
  bool HasBlocksLeft() const;
  absl::Status BeginTensor();
  absl::StatusOr<HeldBytes> Allocate(uint32_t target, size_t device);
  Block CutBlock(Coming& tensor) const;

  const std::unique_ptr<LocalLoad> load_;
  const HostPlan& host_;
  const uint64_t prefetch_;
  std::vector<std::vector<const Plan::Source*>> sources_;  // By target.
  StagingRing::Lease staging_;

  std::mutex mutex_;
  std::condition_variable_any more_due_;
  std::condition_variable arrived_;
  absl::Status status_;
  std::deque<Coming> coming_;
  // Counts of tensors: handed over, given memory, and that may be given memory.
  uint64_t handed_ = 0;
  uint64_t begun_ = 0;
  uint64_t due_;
  // By GPU: what small tensors have left of its latest granule.
  std::vector<HeldBytes> spare_;

  // Last, since they use all of the above.
  std::vector<std::jthread> readers_;
};

}  // namespace weightlift
