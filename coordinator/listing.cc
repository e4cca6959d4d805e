#include "coordinator/listing.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "coordinator/load/model_view.h"
#include "coordinator/membership/host_choice.h"

namespace weightlift {
namespace {

v1::Worker Describe(const Member& member, const PoolBytes& available) {
  const internal::WorkerState& state = member.state;
  v1::Worker worker;
  worker.set_id(state.id());
  if (state.has_host_index()) worker.set_host_index(state.host_index());
  worker.set_incarnation(state.incarnation());
  worker.set_connected(member.connected());
  worker.set_draining(state.draining());
  for (const internal::Device& known : state.devices()) {
    const int local = worker.devices_size();
    v1::Worker::Device& device = *worker.add_devices();
    device.set_name(known.name());
    device.set_uuid(known.uuid());
    if (!member.connected()) continue;
    for (const internal::LoadTaskState& load_task : state.load_tasks()) {
      if (local >= load_task.device_bytes_size()) continue;
      device.set_resident_bytes(device.resident_bytes() + load_task.device_bytes(local));
    }
    uint64_t free = known.pools().empty() ? 0 : UINT64_MAX;
    for (const std::string& key : known.pools()) free = std::min(free, BytesIn(available, key));
    device.set_free_bytes(free);
  }
  return worker;
}

}  // namespace

absl::StatusOr<Coordinator::Ticket> FindModel(const Coordinator& coordinator,
                                              const v1::ModelRequest& request, Prefer prefer) {
  LoadEntries named = coordinator.registry().Named(request.name());
  if (request.version() != 0) {
    std::erase_if(named,
                  [&](const auto& e) { return e->load.record().version() != request.version(); });
  } else if (prefer == Prefer::kResident) {
    std::ranges::stable_partition(
        named, [](const auto& entry) { return entry->load.phase() == Load::Phase::kResident; });
  }
  if (named.empty() ||
      (named.front()->load.outcome().ok() && !IsListed(*named.front(), coordinator.fleet()))) {
    return NoSuchModel(request.name(), request.version());
  }
  return named.front();
}

v1::ListResponse ListAll(const Coordinator& coordinator) {
  const Fleet& fleet = coordinator.fleet();
  v1::ListResponse list;
  std::map<std::string, uint64_t> reserved;
  const LoadEntry* failed = nullptr;
  for (const auto& [id, entry] : coordinator.registry().all()) {
    if (!entry->name().empty() && StateOf(entry->load, fleet) == v1::Model::FAILED &&
        (failed == nullptr || entry->requested > failed->requested)) {
      failed = entry.get();
    }
    if (!entry->name().empty() && IsListed(*entry, fleet))
      *list.add_models() = ViewOf(*entry, fleet);
    entry->load.ForEachReservation([&](const v1::HostReport& host) {
      uint64_t& bytes = reserved[host.worker_id()] += host.staging_bytes();
      for (const v1::DeviceReport& device : host.devices()) {
        bytes += device.bytes() + device.scratch_bytes();
      }
    });
  }
  if (failed != nullptr) *list.mutable_last_failure() = ViewOf(*failed, fleet);
  std::ranges::sort(*list.mutable_models(), {}, [](const v1::Model& model) {
    return std::tuple<std::string_view, uint64_t>(model.name(), model.version());
  });
  const PoolBytes available = Available(fleet, {.reserved = coordinator.Reserved()});
  for (const Member* member : InOrder(fleet)) {
    v1::Worker& worker = *list.add_workers() = Describe(*member, available);
    worker.set_reserved_bytes(reserved[worker.id()]);
  }
  return list;
}

}  // namespace weightlift
