#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "loader/pipeline/stream_window.h"
#include "python/engine/checkpoint.h"
#include "python/engine/slab_pool.h"

namespace weightlift {

// The destination of weightlift.stream, with the job that fills it. It gives memory to the tensors
// ahead of the one that is asked for, and hands each over once it is whole. For one thread at a
// time. Destruction waits for the reads in flight.
class TensorStream final : public Destination {
 public:
  // The arguments of weightlift.stream.
  struct Options {
    std::vector<std::string> devices;
    std::optional<uint64_t> staging_bytes;
    uint64_t alignment = 1;
    uint64_t prefetch = 0;
    // The memory comes through Provide, and outlives the stream.
    bool callers_memory = false;
  };

  // How many more tensors are to be given memory now.
  struct Due {
    // For the one that is asked for, and the next `prefetch`.
    uint32_t required = 0;
    // Those, and the rest that fit the budget for reading ahead.
    uint32_t wanted = 0;
  };

  // A tensor that is whole.
  struct Item {
    // By device. Empty in the caller's memory.
    std::vector<HeldBytes> replicas;
    std::vector<std::string> warnings;
  };

  // Returns once the files are open. RESOURCE_EXHAUSTED if at some point a tensor and the next
  // `prefetch` would not fit.
  static absl::StatusOr<std::shared_ptr<TensorStream>> Start(
      std::shared_ptr<const Checkpoint> checkpoint, const Options& options,
      const std::stop_token& stop);

  TensorStream(std::shared_ptr<const Checkpoint> checkpoint, Options options, Devices devices);
  ~TensorStream() override;

  // `asking` says whether the next tensor is being asked for.
  Due DueNow(bool asking) const;
  // Gives the next tensors their memory: by tensor, then by device. With `last_of_room`, nothing
  // more than is required will be wanted.
  void Provide(std::span<const Address> addresses, bool last_of_room);
  // Does that with memory of the stream's own.
  absl::Status AllocateDue(bool asking);

  // The next tensor, or nothing if it is not whole within `timeout`. OUT_OF_RANGE after the last.
  std::optional<absl::StatusOr<Item>> Next(absl::Duration timeout);

  // After the last tensor: the job's report, or nothing if that is not there within `timeout`.
  std::optional<absl::StatusOr<v1::Report>> Finish(absl::Duration timeout);

  bool callers_memory() const { return options_.callers_memory; }

  // For the job's worker.
  absl::StatusOr<Weights> Open(const Request& request) override;

 private:
  // Divides the staging budget, and returns the pipeline's share.
  absl::StatusOr<uint64_t> Budget();
  void Run(Job job, const std::stop_token& stop);
  uint64_t BytesOf(uint32_t begin, uint32_t end) const { return starts_[end] - starts_[begin]; }
  // Memory for the tensors from `provided_` to `end`, on one device.
  absl::StatusOr<std::vector<HeldBytes>> AllocateOnHost(uint32_t end, DeviceName device);
  absl::StatusOr<std::vector<HeldBytes>> AllocateOnGpu(size_t device);

  const std::shared_ptr<const Checkpoint> checkpoint_;
  const Options options_;
  const Devices devices_;
  const uint32_t tensors_;
  const std::vector<uint64_t> starts_;  // The bytes before each tensor, and in all.
  // By tensor: the end of the batch that it is in. A batch gets its memory at once.
  std::vector<uint32_t> batch_ends_;
  uint64_t ahead_bytes_ = 0;
  uint32_t handed_ = 0;
  uint32_t provided_ = 0;

  Fallbacks fallbacks_;
  std::shared_ptr<SlabPool> slabs_;
  std::vector<HeldBytes> spare_;  // By GPU: what small tensors have left of its latest granule.
  std::deque<HeldBytes> coming_;  // By tensor from `handed_` on, then by device.
  StreamWindow window_;

  std::mutex mutex_;
  std::condition_variable_any changed_;
  bool open_ = false;
  std::optional<JobResult> result_;
  std::jthread job_;
};

}  // namespace weightlift
