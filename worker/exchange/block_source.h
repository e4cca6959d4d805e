// Where a sender gets its blocks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <stop_token>

#include "absl/status/statusor.h"
#include "loader/diagnosis/recorder.h"
#include "loader/plan/wants.h"
#include "weightlift/v1/report.pb.h"
#include "worker/exchange/read_schedule.h"

namespace weightlift {

// A reader of one block at a time from a BlockSource. For one thread.
class BlockFetcher {
 public:
  virtual ~BlockFetcher() = default;

  // Called for each block as it is started, by all fetchers of a source in turn, so it does not
  // wait. Prepare or Skip follows.
  virtual void Announce(const ExchangePlan& /*plan*/, const ReadTask& /*read_task*/) {}
  virtual void Skip() {}

  // Chooses what Read gets: at least the bytes of these block copies, which are of the read task's
  // block and outlive the read. Returns about how many bytes that is.
  virtual absl::StatusOr<uint64_t> Prepare(const ExchangePlan& plan, const ReadTask& read_task,
                                           std::span<const BlockCopy> block_copies) = 0;

  // Whether what it is prepared for lies in host memory, so that reading it takes only the CPU.
  virtual bool is_at_hand() const = 0;

  // Puts each byte at its offset in the block. If the source may hang, this uses nothing that the
  // source does not own, since it may outlast the exchange.
  virtual absl::Status Read(std::span<std::byte> slot) = 0;

  // Bytes of the block, from `offset` on, and the memory that is their final place.
  struct Spot {
    uint64_t offset = 0;
    std::span<std::byte> memory;
  };
  // In place of Read: fills the spots, which are in order and do not overlap, if that is sure not
  // to hang. Returns whether it has.
  virtual absl::StatusOr<bool> ReadInPlace(std::span<const Spot> /*spots*/) { return false; }
};

// The origin of a sender's blocks: storage, or resident weights. Thread-safe. It outlives its
// readers.
class BlockSource {
 public:
  virtual ~BlockSource() = default;

  virtual bool may_hang() const = 0;
  // The activity that its reads count as, in stage times and traces.
  virtual const Activity& activity() const = 0;
  // Its reads give up on `stop` where they can.
  virtual std::unique_ptr<BlockFetcher> NewFetcher(const std::stop_token& stop) = 0;

  // Fills in what has been read from storage, and adds its fallbacks.
  virtual void Count(internal::ExchangeState& state) const = 0;
};

}  // namespace weightlift
