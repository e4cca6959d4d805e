#include "coordinator/membership/admission.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"

namespace weightlift {

uint64_t BytesIn(const PoolBytes& bytes, const std::string& key) {
  const auto entry = bytes.find(key);
  return entry == bytes.end() ? 0 : entry->second;
}

void AddPlanned(const internal::WorkerState& worker, const v1::HostReport& host, PoolBytes& bytes) {
  for (const std::string& key : worker.staging_pools()) bytes[key] += host.staging_bytes();
  for (int i = 0; i < std::min(worker.devices_size(), host.devices_size()); ++i) {
    for (const std::string& key : worker.devices(i).pools()) {
      bytes[key] += host.devices(i).bytes() + host.devices(i).scratch_bytes();
    }
  }
}

void AddHeld(const internal::WorkerState& worker, const internal::LoadTaskState& load_task,
             PoolBytes& bytes) {
  for (int i = 0; i < std::min(worker.devices_size(), load_task.device_bytes_size()); ++i) {
    for (const std::string& key : worker.devices(i).pools())
      bytes[key] += load_task.device_bytes(i);
  }
}

PoolBytes Available(const Fleet& fleet, const Ledger& ledger) {
  // One pool, combined over the workers that share it.
  struct PoolState {
    uint64_t arrival = 0;
    uint64_t free = 0;
    uint64_t promised = 0;
  };
  std::map<std::string, PoolState> pool_states;
  for (const auto& [id, member] : fleet.members()) {
    if (!member.connected()) continue;
    for (const internal::Pool& pool : member.state.pools()) {
      PoolState& pool_state = pool_states[pool.key()];
      pool_state.promised += pool.promised_bytes();
      // Of the workers that share a pool, the one heard last knows best what is free.
      if (member.arrival < pool_state.arrival) continue;
      pool_state.arrival = member.arrival;
      pool_state.free = pool.free_bytes();
    }
  }
  PoolBytes available;
  for (const auto& [key, pool_state] : pool_states) {
    const uint64_t there = pool_state.free + BytesIn(ledger.replaced, key);
    available[key] = there - std::min(there, pool_state.promised + BytesIn(ledger.reserved, key));
  }
  return available;
}

absl::Status CheckFit(const v1::Report& plan, const Fleet& fleet, const Ledger& ledger) {
  PoolBytes needed;
  for (const v1::HostReport& host : plan.hosts()) {
    AddPlanned(fleet.Find(host.worker_id())->state, host, needed);
  }
  const PoolBytes available = Available(fleet, ledger);
  for (const v1::HostReport& host : plan.hosts()) {
    for (const internal::Pool& pool : fleet.Find(host.worker_id())->state.pools()) {
      const uint64_t need = BytesIn(needed, pool.key());
      const uint64_t free = BytesIn(available, pool.key());
      if (need <= free) continue;
      const bool shared = BytesIn(ledger.reserved, pool.key()) + pool.promised_bytes() > 0;
      return Annotate(absl::ResourceExhaustedError(absl::StrCat(
                          "the load does not fit in ", Printable(pool.description()), ": it needs ",
                          FormatBytes(need), " and ", FormatBytes(free), " is free",
                          shared ? " beside other running loads" : "", ", a shortfall of ",
                          FormatBytes(need - free), " (", need - free,
                          " bytes); free some memory, or shard over more devices or machines")),
                      fleet.LabelOf(host.worker_id()));
    }
  }
  return absl::OkStatus();
}

}  // namespace weightlift
