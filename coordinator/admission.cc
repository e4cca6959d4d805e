#include "coordinator/admission.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "loader/base/text.h"

namespace weightlift {
namespace {

uint64_t Lookup(const PoolBytes& bytes, const std::string& key) {
  const auto entry = bytes.find(key);
  return entry == bytes.end() ? 0 : entry->second;
}

struct Supply {
  uint64_t arrival = 0;
  uint64_t free = 0;
  uint64_t promised = 0;
};

std::map<std::string, Supply> Supplies(const Fleet& fleet) {
  std::map<std::string, Supply> supplies;
  for (const auto& [id, member] : fleet.members()) {
    if (!member.connected()) continue;
    for (const internal::Pool& pool : member.state.pools()) {
      Supply& supply = supplies[pool.key()];
      supply.promised += pool.promised_bytes();
      if (member.arrival < supply.arrival) continue;
      supply.arrival = member.arrival;
      supply.free = pool.free_bytes();
    }
  }
  return supplies;
}

}  // namespace

void AddPlanned(const internal::WorkerState& worker, const v1::HostReport& host, PoolBytes& bytes) {
  for (const std::string& key : worker.staging_pools()) bytes[key] += host.staging_bytes();
  for (int i = 0; i < std::min(worker.devices_size(), host.devices_size()); ++i) {
    for (const std::string& key : worker.devices(i).pools()) bytes[key] += host.devices(i).bytes();
  }
}

void AddHeld(const internal::WorkerState& worker, const internal::Part& part, PoolBytes& bytes) {
  for (int i = 0; i < std::min(worker.devices_size(), part.device_bytes_size()); ++i) {
    for (const std::string& key : worker.devices(i).pools()) bytes[key] += part.device_bytes(i);
  }
}

absl::Status CheckFit(const v1::Report& plan, const Fleet& fleet, const Ledger& ledger) {
  PoolBytes needed;
  for (const v1::HostReport& host : plan.hosts()) {
    AddPlanned(fleet.Find(host.worker_id())->state, host, needed);
  }
  std::map<std::string, Supply> supplies = Supplies(fleet);
  for (const v1::HostReport& host : plan.hosts()) {
    for (const internal::Pool& pool : fleet.Find(host.worker_id())->state.pools()) {
      const Supply& supply = supplies[pool.key()];
      const uint64_t there = supply.free + Lookup(ledger.replaced, pool.key());
      const uint64_t claimed = supply.promised + Lookup(ledger.reserved, pool.key());
      const uint64_t available = there - std::min(there, claimed);
      const uint64_t need = Lookup(needed, pool.key());
      if (need <= available) continue;
      return absl::ResourceExhaustedError(
          absl::StrCat(fleet.LabelOf(host.worker_id()), ": the load does not fit in ",
                       Printable(pool.description()), ": it needs ", FormatBytes(need), " and ",
                       FormatBytes(available), " is free", claimed > 0 ? " beside other loads" : "",
                       ", a shortfall of ", FormatBytes(need - available), " (", need - available,
                       " bytes); free some memory, or shard over more devices or machines"));
    }
  }
  return absl::OkStatus();
}

}  // namespace weightlift
