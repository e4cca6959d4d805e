#include "loader/plan/name_history.h"

#include <xxhash.h>

#include <algorithm>

namespace weightlift {
namespace {

// The values of NameHistory.first_weights that are no WeightsId.
constexpr uint64_t kNoWeights = 0;
constexpr uint64_t kAnyOnOneDevice = 1;
constexpr uint64_t kDisputedWeights = 2;  // Workers remember different ones.

uint64_t AsFirstWeights(const internal::LoadRecord& record) {
  const bool one_device = record.hosts_size() == 1 && record.hosts(0).devices() == 1;
  return one_device ? kAnyOnOneDevice : WeightsId(record);
}

}  // namespace

uint64_t WeightsId(const internal::LoadRecord& record) {
  internal::LoadRecord facts;
  facts.set_fingerprint(record.fingerprint());
  if (record.fingerprint().empty()) {
    facts.set_id(record.id());
    facts.set_order(record.order());
  }
  *facts.mutable_hosts() = record.hosts();
  *facts.mutable_family_rules() = record.family_rules();
  *facts.mutable_keep_f32() = record.keep_f32();
  const v1::LoadSpec& given = record.request().spec();
  v1::LoadSpec& spec = *facts.mutable_request()->mutable_spec();
  if (given.has_rules()) {
    *spec.mutable_rules() = given.rules();
  } else {
    spec.set_preset(given.has_preset() ? given.preset() : "replicate");
  }
  spec.set_mesh(given.mesh());
  spec.set_dtype(given.dtype());
  spec.set_select(given.select());
  const std::string bytes = facts.SerializeAsString();
  return std::max<uint64_t>(XXH3_64bits(bytes.data(), bytes.size()), kDisputedWeights + 1);
}

bool CouldMix(const internal::LoadRecord& record) {
  return record.first_weights() != kNoWeights && record.first_weights() != AsFirstWeights(record);
}

internal::NameHistory HistoryAtStart(const internal::LoadRecord& record) {
  internal::NameHistory history;
  history.set_name(record.request().name());
  history.set_last_version(record.version());
  history.set_first_weights(record.first_weights());
  return history;
}

internal::NameHistory HistoryAtCommit(const internal::LoadRecord& record) {
  internal::NameHistory history = HistoryAtStart(record);
  if (history.first_weights() == kNoWeights) history.set_first_weights(AsFirstWeights(record));
  return history;
}

bool NameHistories::Merge(const internal::NameHistory& other) {
  if (other.name().empty()) return false;  // A dry run has no name.
  internal::NameHistory& own = by_name_[other.name()];
  own.set_name(other.name());
  uint64_t first = own.first_weights();
  if (other.first_weights() != kNoWeights && other.first_weights() != first) {
    first = first == kNoWeights ? other.first_weights() : kDisputedWeights;
  }
  const bool news = first != own.first_weights() || other.last_version() > own.last_version();
  own.set_first_weights(first);
  own.set_last_version(std::max(own.last_version(), other.last_version()));
  return news;
}

const internal::NameHistory& NameHistories::Of(const std::string& name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? internal::NameHistory::default_instance() : found->second;
}

}  // namespace weightlift
