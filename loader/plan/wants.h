// Which devices and hosts need which bytes of a block.
#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "loader/plan/exchange_plan.h"
#include "loader/plan/replicas.h"

namespace weightlift {

// Bytes of a stored piece that go to the same place in the shards of some devices.
struct Want {
  // From the start of the piece to the start of the shard.
  StridedCopy copy;
  // Global device numbers, and the hosts of those devices. Both in rising order.
  std::span<const uint32_t> devices;
  std::span<const uint32_t> hosts;
  // Which of each device's views of the tensor takes it.
  uint32_t view = 0;
};

// The part of a Want that lies in one block.
struct BlockCopy {
  const Want* want = nullptr;
  uint32_t target = 0;
  // From the start of the block to the start of the shard.
  StridedCopy copy;
};

// An index of the bytes that some devices want of one source id. It is worked out for each form of
// piece when that is first met, so a reader pays only for its own blocks. Thread-safe.
class Wants {
 public:
  // With kHosts, runs that follow each other and go to the same hosts are one Want, of which only
  // the source and the hosts mean anything.
  enum class Detail : uint8_t { kDevices, kHosts };

  // `plan` outlives this. With no `source_id`, it covers all source ids together.
  Wants(const ExchangePlan& plan, std::optional<uint32_t> source_id, Range devices,
        Detail detail = Detail::kDevices)
      : plan_(plan), source_id_(source_id), devices_(devices), detail_(detail) {}

  // The wants of one stored piece. They last as long as this object.
  std::span<const Want> Of(const Plan::Source& source) const;

  // The copies out of `block`. Their order does not depend on the devices asked about: one host's
  // come in the same order here as among those of the whole job. Sender and receiver rely on that.
  std::vector<BlockCopy> In(uint64_t block) const;

 private:
  // The devices that want one box of a tensor, and their hosts.
  struct Takers {
    Replicas replicas;
    std::vector<uint32_t> hosts;
  };

  const std::vector<Takers>& TakersOf(uint32_t spec) const;
  std::vector<Want> WorkOut(uint32_t form, const std::vector<TensorBox>* boxes) const;

  const ExchangePlan& plan_;
  const std::optional<uint32_t> source_id_;
  const Range devices_;
  const Detail detail_;

  mutable std::mutex mutex_;
  mutable absl::node_hash_map<uint32_t, std::vector<Takers>> by_spec_;
  mutable absl::node_hash_map<std::pair<uint32_t, uint32_t>, std::vector<Want>> by_form_and_kind_;
};

// The ranges of a block to read for these copies: sorted, with the gaps filled that `plan` reads
// across.
std::vector<Range> RangesToRead(std::span<const BlockCopy> block_copies, const Plan& plan);

}  // namespace weightlift
