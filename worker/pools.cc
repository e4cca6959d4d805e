#include "worker/pools.h"

#include <algorithm>
#include <string>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "loader/device/host_memory.h"
#include "loader/plan/spec.h"

namespace weightlift {
namespace {

// Adds the pool unless the state has it. Returns its key.
const std::string& AddPool(const MemoryPool& pool, internal::WorkerState& state) {
  if (std::ranges::count(state.pools(), pool.key, &internal::Pool::key) > 0) return pool.key;
  internal::Pool& added = *state.add_pools();
  added.set_key(pool.key);
  added.set_description(pool.description);
  added.set_free_bytes(pool.free_bytes);
  return pool.key;
}

}  // namespace

void AddPools(const Host& host, internal::WorkerState& state) {
  for (const MemoryPool& pool : HostMemoryPools()) state.add_staging_pools(AddPool(pool, state));
  for (Device* device : host.devices) {
    const DeviceInfo& info = device->info();
    internal::Device& entry = *state.add_devices();
    entry.set_cuda(info.kind == DeviceKind::kCuda);
    entry.set_name(info.name);
    entry.set_uuid(info.uuid);
    entry.set_model(info.model);
    if (!entry.cuda()) {
      *entry.mutable_pools() = state.staging_pools();
    } else if (const auto pools = device->Pools(); pools.ok()) {
      for (const MemoryPool& pool : *pools) entry.add_pools(AddPool(pool, state));
    } else {
      *entry.mutable_error() = ToError(pools.status());
    }
  }
}

void AddPromises(const Footprint& promised, internal::WorkerState& state) {
  for (internal::Pool& pool : *state.mutable_pools()) {
    const auto draws = [&](const auto& keys) { return std::ranges::count(keys, pool.key()) > 0; };
    uint64_t bytes = draws(state.staging_pools()) ? promised.staging_bytes : 0;
    for (int i = 0; i < state.devices_size(); ++i) {
      if (draws(state.devices(i).pools())) bytes += promised.device_bytes[i];
    }
    pool.set_promised_bytes(bytes);
  }
}

void AddLimitPools(uint64_t limit, internal::WorkerState& state) {
  for (int i = 0; i < state.devices_size(); ++i) {
    uint64_t held = 0;
    for (const internal::LoadTaskState& task : state.load_tasks()) {
      if (i < task.device_bytes_size()) held += task.device_bytes(i);
    }
    const MemoryPool pool{.key = absl::StrCat("limit:", state.id(), ":", i),
                          .description = absl::StrCat("the --memory-limit of ", FormatBytes(limit),
                                                      " on ", state.devices(i).name()),
                          .free_bytes = limit - std::min(limit, held)};
    state.mutable_devices(i)->add_pools(AddPool(pool, state));
  }
}

}  // namespace weightlift
