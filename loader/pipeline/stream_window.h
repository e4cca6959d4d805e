#pragma once

#include <condition_variable>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <stop_token>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "loader/device/device.h"
#include "loader/plan/block_stream.h"

namespace weightlift {

// The tensors of a stream that have memory and have not been taken yet. A consumer gives memory to
// the next tensors and takes the whole ones, both in the order of the plan's targets. The pipeline
// reads no further than the memory goes, which is all the back-pressure there is. Thread-safe.
class StreamWindow {
 public:
  // `bytes` is each tensor's size on each of the devices.
  StreamWindow(std::span<const uint64_t> bytes, uint32_t devices);

  // For the consumer.

  // Gives the next tensors their memory: by tensor, then by device.
  void Provide(std::span<const Address> addresses);
  // Takes the next tensor, and says whether a cast has made a finite value of it infinite. Its
  // files were unchanged after its last read. Nothing if it is not whole within `timeout`.
  std::optional<absl::StatusOr<bool>> Take(absl::Duration timeout);
  // From now on, Take gives this error in place of a tensor that is not whole.
  void Fail(const absl::Status& error);

  // For the pipeline.

  // How many tensors have had memory.
  uint32_t provided() const;
  // Waits until more than `tensors` have. False if there are no more, or on `stop`.
  bool AwaitMore(uint32_t tensors, const std::stop_token& stop);
  // Turns the offsets of a block's puts, which count from the start of their tensors, into
  // addresses.
  void Place(Block& block) const;
  // Comes before Complete. Take gives `verdict` in place of that tensor, unless it is OK.
  void NoteOverflow(uint32_t target, absl::Status verdict);
  // The block's bytes are on their devices.
  void Complete(const Block& block);

 private:
  const uint32_t devices_;
  mutable std::mutex mutex_;
  std::condition_variable_any more_provided_;
  std::condition_variable next_is_whole_;
  std::vector<Address> addresses_;
  std::vector<uint64_t> bytes_left_;  // By tensor, over all devices.
  std::map<uint32_t, absl::Status> overflows_;
  uint32_t taken_ = 0;
  absl::Status error_;
};

}  // namespace weightlift
