#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <stop_token>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "worker/exchange/block_source.h"
#include "worker/exchange/slots.h"

namespace weightlift {

class Inbox;

// A block that has been read.
struct ReadBlock {
  ReadTask read_task;
  std::span<const BlockCopy> block_copies;
  SlotPool::Slot slot;
  // The read task is finished when the last copy of this is gone.
  std::shared_ptr<void> receipt;
};

// The threads that work through a sender's orders, each with one block at a time. Thread-safe.
class Readers {
 public:
  // The readers' source, staging slots and callbacks.
  struct Options {
    const ExchangePlan& plan;
    // This host's own, which outlives the readers. Null for a source peer.
    Inbox* inbox = nullptr;
    std::shared_ptr<BlockSource> source;
    std::shared_ptr<SlotPool> slots;
    // Whether all hosts share this one's memory, so that no link has a latency to cover.
    bool on_one_machine = false;
    std::shared_ptr<Recorder> recorder;
    // Called from a reader's thread, with its track and each block that some host wants. It may
    // wait until `stop`.
    std::function<void(const ReadBlock&, Track&, const std::stop_token& stop)> pass_on;
    // Called from any thread, with no lock held.
    std::function<void(const absl::Status&)> fail;
    // Called from any thread when a task is finished. It takes no lock.
    std::function<void()> changed;
  };

  // Throws std::system_error if the threads cannot be started.
  explicit Readers(Options options);
  // A read that hangs is left behind with its slot. Nothing is called back afterwards.
  ~Readers();

  void Follow(const internal::Orders& orders);
  // Nothing is read before this.
  void Begin();

  // Fills in the orders' version, the tasks, the reads and their rate.
  void Report(internal::ExchangeState& state) const;

 private:
  class Shared;

  void Stop();

  const std::shared_ptr<Shared> shared_;
  std::vector<std::thread> threads_;
};

}  // namespace weightlift
