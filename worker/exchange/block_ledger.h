#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"

namespace weightlift {

// Which blocks of which sources a host has, and which a thread is putting. Thread-safe.
class BlockLedger {
 public:
  // The sole right to put one block. It ends with this object.
  class Claim {
   public:
    // Waits for another thread's claim on that block to end. The ledger outlives this.
    Claim(BlockLedger& ledger, uint32_t source_id, uint64_t block);
    ~Claim();
    Claim(const Claim&) = delete;
    Claim& operator=(const Claim&) = delete;

    // Whether the host had the block already.
    bool is_duplicate() const { return duplicate_; }
    // The host has it from now on.
    void Accept() { accepted_ = true; }

   private:
    BlockLedger& ledger_;
    const std::pair<uint32_t, uint64_t> key_;
    bool duplicate_ = false;
    bool accepted_ = false;
  };

  // Whether the host has the block, or a thread is putting it.
  bool Has(uint32_t source_id, uint64_t block) const;

 private:
  bool IsAccepted(uint32_t source_id, uint64_t block) const;

  mutable std::mutex mutex_;
  std::condition_variable released_;
  // A bit for each block, in words by source id and by block / 64.
  absl::flat_hash_map<std::pair<uint32_t, uint64_t>, uint64_t> accepted_;
  absl::flat_hash_set<std::pair<uint32_t, uint64_t>> claimed_;
};

}  // namespace weightlift
