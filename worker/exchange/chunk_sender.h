#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <stop_token>

#include "absl/status/status.h"
#include "loader/pipeline/weights.h"
#include "loader/plan/chunks.h"
#include "loader/plan/relays.h"
#include "worker/exchange/chunk_header.h"
#include "worker/exchange/outbox.h"
#include "worker/exchange/overflows.h"
#include "worker/exchange/readers.h"
#include "worker/exchange/rebuilder.h"

namespace weightlift {

// Makes messages of blocks that have been read and of chunks that are to be relayed, and posts them
// along their routes. Thread-safe. Both calls may wait for a slot, and give up quietly on `stop`.
class ChunkSender {
 public:
  // The constructor's arguments. The references outlive the sender.
  struct Options {
    const ExchangePlan& plan;
    uint64_t load = 0;
    std::optional<uint32_t> host;
    RelayRouter& router;
    Outbox& outbox;
    Overflows& overflows;
    std::shared_ptr<SlotPool> pack_slots;
    std::shared_ptr<Recorder> recorder;
  };

  explicit ChunkSender(Options options);

  // To every other host that wants some of it.
  absl::Status Send(const ReadBlock& block, Track& track, const std::stop_token& stop) const;

  // Passes on a chunk that this host has put into `weights`, by reading it back from there. So a
  // relay holds none of its sender's memory, and never makes that wait. `receipt` is kept until the
  // messages have been taken.
  absl::Status Relay(const ChunkHeader& header, const Weights& weights, Rebuilder& rebuilder,
                     const std::shared_ptr<void>& receipt, Track& track,
                     const std::stop_token& stop) const;

 private:
  std::vector<Hop> HopsOf(const OutgoingChunk& outgoing, const ReadTask& read_task) const;
  void Post(OutgoingMessage message, const ChunkHeader& header, std::span<const Hop> hops,
            Track& track) const;
  // A receipt that also counts as sending, for as long as any message that has it is on its way.
  std::shared_ptr<void> WhileSending(std::shared_ptr<void> receipt) const;

  const Options options_;
  std::deque<Wants> wants_;  // By source id.
};

}  // namespace weightlift
