#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <thread>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "loader/pipeline/weights.h"
#include "loader/plan/wants.h"
#include "weightlift/internal/exchange.pb.h"
#include "worker/exchange/chunk_header.h"
#include "worker/exchange/overflows.h"
#include "worker/exchange/readers.h"

namespace weightlift {

// The receiving side of an exchange, which puts a host's bytes on its devices. It accepts each
// block of each source once, from anyone, and is complete when the bytes put are those of its
// shards. Thread-safe.
class Inbox {
 public:
  // The constructor's arguments. The references outlive the inbox.
  struct Options {
    const ExchangePlan& plan;
    uint64_t load = 0;
    uint32_t host = 0;
    Progress& progress;
    Overflows& overflows;
    // Called from any thread when a survey is answered. It takes no lock.
    std::function<void()> changed;
  };

  explicit Inbox(Options options);
  ~Inbox() { Close(); }

  // Neither waits. What comes before Fill is kept until then.
  void Add(std::unique_ptr<Arrival> arrival);
  // A whole block that this host has read itself.
  void Add(const ReadBlock& block);

  // Starts putting, and returns when all is there, or with the first failure, or CANCELLED.
  // `weights` is used until it is complete or closed. Called once. With `gather_slots`, each
  // arrival is first gathered into one of them, so that a GPU gets it from pinned memory.
  absl::Status Fill(const Weights& weights, std::shared_ptr<SlotPool> gather_slots,
                    const std::stop_token& stop);

  void Fail(const absl::Status& status);
  // Ends the puts, and drops what has come and will come. For the thread that called Fill.
  void Close();

  void Survey(uint64_t survey);
  // The survey's answer, the counts of what was received, and for how long that was held.
  void Report(internal::ExchangeState& state) const;

 private:
  // A queued piece of work: an arrival, or else a block with its slot, or else a survey.
  struct Item {
    std::unique_ptr<Arrival> arrival;
    ReadBlock own;
    uint64_t survey = 0;
    Instant added;
    std::shared_ptr<void> backlog;  // Until a thread takes it.
  };
  // The state of one thread that puts bytes on the devices.
  struct Putter {
    Track track;
    std::stop_token stop;
    // Before the queues, which after an error may still be copying from it.
    SlotPool::Slot gathered;
    std::vector<std::unique_ptr<CopyQueue>> queues;  // By device, made on first use.
  };

  void Add(Item item);
  void Run(const std::stop_token& stop, const Weights& weights, int thread);
  absl::Status Receive(const Item& item, const Weights& weights, Putter& putter);
  // Copies the payload into `putter.gathered`. Empty if the inbox closes first.
  std::span<const std::byte> Gather(Fragments payload, uint64_t bytes, Putter& putter);
  // With the mutex held.
  void CountHeld(int change);
  // The block copies' source offsets count from the start of `payload`.
  absl::Status Accept(uint32_t source_id, uint64_t block, std::span<const BlockCopy> block_copies,
                      Fragments payload, const Weights& weights, Putter& putter);
  // Waits for all that was put.
  absl::Status Drain(Putter& putter);
  // Marks a block as accepted. Returns whether it already was.
  bool Mark(uint32_t source_id, uint64_t block);
  bool Has(uint32_t source_id, uint64_t block) const;
  void Answer(uint64_t survey);

  const Options options_;
  std::deque<Wants> wants_;  // By source id.
  std::shared_ptr<SlotPool> gather_slots_;

  mutable std::mutex mutex_;
  std::condition_variable_any added_;
  std::condition_variable_any ended_;
  std::deque<Item> items_;
  bool closed_ = false;
  absl::Status error_;
  // A bit for each block, in words by source id and by block / 64.
  absl::flat_hash_map<std::pair<uint32_t, uint64_t>, uint64_t> accepted_;
  uint64_t put_bytes_ = 0;
  uint64_t received_bytes_ = 0;
  uint64_t corrupt_messages_ = 0;
  // How many arrivals are held, and when that number last changed.
  int64_t held_ = 0;
  Instant held_since_;
  int64_t arrivals_ = 0;
  double hold_seconds_ = 0;  // Summed over all arrivals.
  double full_seconds_ = 0;
  uint64_t asked_ = 0;
  uint64_t answered_ = 0;
  std::vector<internal::Blocks> lacking_;

  std::vector<std::jthread> threads_;
};

}  // namespace weightlift
