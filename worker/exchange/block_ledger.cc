#include "worker/exchange/block_ledger.h"

namespace weightlift {

BlockLedger::Claim::Claim(BlockLedger& ledger, uint32_t source_id, uint64_t block)
    : ledger_(ledger), key_(source_id, block) {
  std::unique_lock lock(ledger_.mutex_);
  ledger_.released_.wait(lock, [&] { return !ledger_.claimed_.contains(key_); });
  ledger_.accepted_.try_emplace({source_id, block / 64});  // The destructor must not allocate.
  ledger_.claimed_.insert(key_);
  duplicate_ = ledger_.IsAccepted(source_id, block);
}

BlockLedger::Claim::~Claim() {
  const auto [source_id, block] = key_;
  const std::scoped_lock lock(ledger_.mutex_);
  if (accepted_) ledger_.accepted_[{source_id, block / 64}] |= uint64_t{1} << block % 64;
  ledger_.claimed_.erase(key_);
  ledger_.released_.notify_all();
}

bool BlockLedger::Has(uint32_t source_id, uint64_t block) const {
  const std::scoped_lock lock(mutex_);
  return IsAccepted(source_id, block) || claimed_.contains({source_id, block});
}

bool BlockLedger::IsAccepted(uint32_t source_id, uint64_t block) const {
  const auto word = accepted_.find({source_id, block / 64});
  return word != accepted_.end() && (word->second >> block % 64 & 1) != 0;
}

}  // namespace weightlift
