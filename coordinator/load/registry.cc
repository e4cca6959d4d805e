#include "coordinator/load/registry.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace weightlift {
namespace {

// Enough for a client to come back and learn how its load ended.
constexpr size_t kRememberedLoads = 64;

// A worker that is away counts too: once the load is forgotten, its task would be taken for a
// resident model.
bool MayBeHeld(const Load& load, const Fleet& fleet) {
  return std::ranges::any_of(load.record().workers(), [&](const std::string& worker) {
    const Member* member = fleet.Find(worker);
    return member != nullptr && member->LoadTaskOf(load.record().id()) != nullptr;
  });
}

}  // namespace

void Registry::Add(std::shared_ptr<LoadEntry> entry) {
  const uint64_t id = entry->id();
  entries_.emplace(id, std::move(entry));
}

LoadEntry* Registry::Find(uint64_t id) const {
  const auto found = entries_.find(id);
  return found == entries_.end() ? nullptr : found->second.get();
}

LoadEntries Registry::Named(const std::string& name) const {
  LoadEntries named;
  for (const auto& [id, entry] : entries_) {
    if (!name.empty() && entry->name() == name && entry->same_as == nullptr) named.push_back(entry);
  }
  std::ranges::sort(named, std::greater(), [](const auto& entry) {
    // A load that never got its hosts has no order.
    return std::tuple(entry->load.phase() == Load::Phase::kWaiting,
                      std::max(entry->load.record().order(), entry->requested), entry->id());
  });
  return named;
}

void Registry::Prune(const Fleet& fleet) {
  std::vector<std::pair<absl::Time, uint64_t>> over;
  for (const auto& [id, entry] : entries_) {
    if (entry->load.phase() == Load::Phase::kEnded && !MayBeHeld(entry->load, fleet)) {
      // A dry run's result has been handed over, or is held by whoever waits for it.
      over.emplace_back(entry->name().empty() ? absl::InfinitePast() : entry->load.phase_since(),
                        id);
    }
  }
  if (over.size() <= kRememberedLoads) return;
  std::ranges::sort(over);
  over.resize(over.size() - kRememberedLoads);
  for (const auto& [ended, id] : over) entries_.erase(id);
}

bool IsHeld(const Load& load, const Fleet& fleet) {
  return std::ranges::any_of(load.record().workers(), [&](const std::string& worker) {
    return fleet.LoadTaskOn(worker, load.record().id()) != nullptr;
  });
}

}  // namespace weightlift
