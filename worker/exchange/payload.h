#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "loader/device/device.h"
#include "loader/plan/strided_copy.h"
#include "worker/exchange/checksum.h"

namespace weightlift {

// A message's bytes, which a transport may have broken up anywhere.
class Payload {
 public:
  // The fragments outlive this, and the copies from them.
  explicit Payload(Fragments fragments);

  // Starts `copy`, whose source counts through all fragments and whose destination from `shard`.
  absl::Status Put(const StridedCopy& copy, uint32_t label, Address shard, CopyQueue& queue) const;

  void AddTo(Checksum& checksum, Range range) const;

 private:
  // Puts one element that is cast, and lies in several fragments.
  absl::Status PutBroken(const StridedCopy& element, uint32_t label, Address shard,
                         CopyQueue& queue) const;
  size_t FragmentOf(uint64_t offset) const;
  const std::byte* At(uint64_t offset) const;

  Fragments fragments_;
  std::vector<uint64_t> ends_;
};

}  // namespace weightlift
