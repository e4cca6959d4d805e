#include "worker/worker.h"

#include <algorithm>
#include <random>
#include <utility>

#include "loader/device/host_memory.h"
#include "loader/plan/spec.h"
#include "worker/part.h"

namespace weightlift {
namespace {

constexpr absl::Duration kIdleInterval = absl::Seconds(1);

uint64_t RandomIncarnation() {
  std::random_device random;
  return uint64_t{random()} << 32 | random();
}

internal::Pool& AddPool(const MemoryPool& pool, internal::WorkerState& state) {
  for (internal::Pool& known : *state.mutable_pools()) {
    if (known.key() == pool.key) return known;
  }
  internal::Pool& added = *state.add_pools();
  added.set_key(pool.key);
  added.set_description(pool.description);
  added.set_free_bytes(pool.free_bytes);
  return added;
}

}  // namespace

Worker::Worker(Options options) : options_(std::move(options)), incarnation_(RandomIncarnation()) {}

Worker::~Worker() = default;

void Worker::Handle(std::shared_ptr<const internal::Command> command) {
  changed_ = true;
  auto part = parts_.find(command->load());
  if (part == parts_.end()) {
    if (!command->has_scan() && !command->has_prepare()) return;
    const internal::LoadRecord& record =
        command->has_scan() ? command->scan().record() : command->prepare().record();
    part = parts_
               .emplace(command->load(), std::make_shared<Part>(options_.host, record,
                                                                [this] {
                                                                  changed_ = true;
                                                                  options_.wake();
                                                                }))
               .first;
  }
  if (command->has_describe()) {
    *outbox_.emplace_back().mutable_record() = part->second->record();
  } else {
    part->second->Handle(std::move(command));
  }
}

std::vector<internal::WorkerMessage> Worker::Collect(absl::Time now) {
  if (!changed_.exchange(false) && now < next_state_) return {};
  std::vector<internal::WorkerMessage> messages = std::exchange(outbox_, {});
  internal::WorkerState& state = *messages.emplace_back().mutable_state() = State();
  const bool busy = std::ranges::any_of(state.parts(), [](const internal::Part& part) {
    return part.phase() < internal::Part::STAGED;
  });
  next_state_ = now + (busy ? kPollInterval / 2 : kIdleInterval);
  for (const auto& [id, part] : parts_) {
    std::ranges::move(part->TakeAnswers(), std::back_inserter(messages));
  }
  return messages;
}

internal::WorkerState Worker::State() {
  internal::WorkerState state;
  state.set_id(options_.host.worker_id);
  state.set_incarnation(incarnation_);
  state.set_sequence(++sequence_);
  state.set_label(options_.label);
  if (options_.host_index.has_value()) state.set_host_index(*options_.host_index);
  std::erase_if(parts_, [&](const auto& entry) {
    std::optional<internal::Part> part = entry.second->State();
    if (part.has_value()) *state.add_parts() = *part;
    return !part.has_value();
  });
  // After the parts, so that the pools reflect whatever those say they have taken or freed.
  AddPools(state);
  return state;
}

void Worker::AddPools(internal::WorkerState& state) const {
  uint64_t promised = 0;
  for (const auto& [id, part] : parts_) promised += part->PromisedHostBytes();
  for (const MemoryPool& pool : HostMemoryPools()) {
    AddPool(pool, state).set_promised_bytes(promised);
    state.add_staging_pools(pool.key);
  }
  for (Device* device : options_.host.devices) {
    const DeviceInfo& info = device->info();
    internal::Device& entry = *state.add_devices();
    entry.set_cuda(info.kind == DeviceKind::kCuda);
    entry.set_name(info.name);
    entry.set_uuid(info.uuid);
    entry.set_model(info.model);
    if (!entry.cuda()) {
      *entry.mutable_pools() = state.staging_pools();
    } else if (const auto pools = device->Pools(); pools.ok()) {
      for (const MemoryPool& pool : *pools) entry.add_pools(AddPool(pool, state).key());
    } else {
      *entry.mutable_error() = ToError(pools.status());
    }
  }
}

}  // namespace weightlift
