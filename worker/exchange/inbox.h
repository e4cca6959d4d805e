#pragma once

#include <atomic>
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

#include "absl/status/status.h"
#include "loader/pipeline/weights.h"
#include "loader/plan/wants.h"
#include "weightlift/internal/exchange.pb.h"
#include "worker/exchange/block_ledger.h"
#include "worker/exchange/chunk_header.h"
#include "worker/exchange/overflows.h"
#include "worker/exchange/putter.h"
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
    Fallbacks& fallbacks;
    Overflows& overflows;
    // Called from any thread when a survey is answered. It takes no lock.
    std::function<void()> changed;
    // Called from any thread with each chunk that is in `weights` and is to be passed on. It does
    // not wait.
    std::function<void(const ChunkHeader&, const Weights& weights)> relay;
  };

  explicit Inbox(Options options);
  ~Inbox() { Close(); }

  uint32_t host() const { return options_.host; }
  // This host's copies out of a block, or none if it has that block.
  std::vector<BlockCopy> Lacking(uint32_t source_id, uint64_t block) const;

  // Has `fetcher`, which is prepared for `block`, read it straight into the shards, if no other
  // host wants any of it and that can be done. Returns whether the block is dealt with.
  absl::StatusOr<bool> ReadInPlace(const ReadBlock& block, BlockFetcher& fetcher);

  // Neither waits. What comes before Fill is kept until then.
  void Add(std::unique_ptr<Arrival> arrival);
  // A whole block that this host has read itself.
  void Add(const ReadBlock& block);

  // Starts putting, and returns when all is there, or with the first failure, or CANCELLED.
  // `weights` is used until the inbox is closed. Called once. With `pinned`, an arrival that is not
  // in the port's inbound memory is first gathered there, so that a GPU gets it from pinned memory.
  absl::Status Fill(const Weights& weights, bool pinned, const std::stop_token& stop);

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

  void Add(Item item);
  void Run(const std::stop_token& stop, int thread);
  absl::Status Receive(const Item& item, Putter& putter, Track& track);
  // With the mutex held.
  void CountHeld(int change);
  // Puts a block unless the host has it. Returns false if the payload does not match the label.
  absl::StatusOr<bool> Accept(const ChunkHeader& header, std::span<const BlockCopy> block_copies,
                              Fragments payload, const std::optional<Label>& label, Putter& putter);
  void CountPut(std::span<const BlockCopy> block_copies);
  void Answer(uint64_t survey);

  const Options options_;
  std::deque<Wants> wants_;  // By source id.
  BlockLedger ledger_;
  // These three are set by Fill.
  uint64_t total_bytes_ = 0;
  bool pinned_ = false;
  std::atomic<const Weights*> weights_ = nullptr;

  mutable std::mutex mutex_;
  std::condition_variable_any added_;
  std::condition_variable_any ended_;
  std::deque<Item> items_;
  bool closed_ = false;
  absl::Status error_;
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
