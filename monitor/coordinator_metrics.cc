#include "monitor/coordinator_metrics.h"

#include <utility>

#include "weightlift/v1/report.pb.h"

namespace weightlift {
namespace {

void AddByWorker(const FleetSnapshot& snapshot, uint64_t DeviceUse::* bytes, Exposition& out) {
  for (const auto& [worker, devices] : snapshot.workers) {
    for (const auto& [device, use] : devices) {
      out.Add(use.*bytes, {{"worker", worker}, {"device", device}});
    }
  }
}

void AddSnapshot(const FleetSnapshot& snapshot, Exposition& out) {
  out.Gauge("coordinator_running_loads", "Loads that are waiting or under way.")
      .Add(snapshot.running_loads);
  out.Gauge("coordinator_workers", "The workers that it knows of.");
  for (const auto& [state, count] : snapshot.workers_by_state) out.Add(count, {{"state", state}});
  AddByWorker(snapshot, &DeviceUse::resident_bytes,
              out.Gauge("coordinator_resident_bytes", "Device memory held by committed versions."));
  AddByWorker(snapshot, &DeviceUse::reserved_bytes,
              out.Gauge("coordinator_reserved_bytes",
                        "Device memory admitted or taken for loads that have yet to commit."));
  out.Gauge("coordinator_models", "Versions of models that are loading or hold memory.");
  for (const auto& [state, count] : snapshot.versions_by_state) out.Add(count, {{"state", state}});
  out.Gauge("coordinator_model_ready",
            "1 if some version of the model is ready on all of its hosts.");
  for (const auto& [name, model] : snapshot.models) out.Add(model.ready, {{"model", name}});
  out.Gauge("coordinator_model_bytes", "Device memory that the model's versions hold.");
  for (const auto& [name, model] : snapshot.models) out.Add(model.bytes, {{"model", name}});
}

}  // namespace

void CoordinatorMetrics::Observe(FleetSnapshot snapshot) {
  auto shared = std::make_shared<const FleetSnapshot>(std::move(snapshot));
  const std::scoped_lock lock(mutex_);
  snapshot_.swap(shared);
}

void CoordinatorMetrics::Observe(const EndedLoad& load) {
  const std::scoped_lock lock(mutex_);
  replaced_workers_ += load.replaced_workers;
  if (load.outcome != LoadOutcome::kSucceeded) {
    ++by_outcome_[load.outcome == LoadOutcome::kFailed ? "failed" : "cancelled"];
    return;
  }
  ++by_outcome_["succeeded"];
  const v1::Report& report = load.report;
  if (!report.limited_by().empty()) ++by_limit_[report.limited_by()];
  seconds_.Observe(report.seconds());
  reassigned_blocks_ += report.reassigned_blocks();
  double weight_bytes = 0;
  for (const v1::HostReport& host : report.hosts()) {
    bytes_.page_cache += host.cached_bytes();
    bytes_.direct += host.direct_bytes();
    (load.remote ? bytes_.remote : bytes_.buffered) += host.buffered_bytes();
    bytes_.peer += host.received_bytes();
    corrupt_messages_ += host.corrupt_messages();
    for (const v1::DeviceReport& device : host.devices()) {
      weight_bytes += static_cast<double>(device.weight_bytes());
    }
  }
  if (report.seconds() > 0) last_rate_ = weight_bytes / report.seconds();
}

void CoordinatorMetrics::AddTo(Exposition& out) const {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<const FleetSnapshot> snapshot = snapshot_;
  if (snapshot == nullptr) return;
  AddLoads(out);
  lock.unlock();
  AddSnapshot(*snapshot, out);
}

void CoordinatorMetrics::AddLoads(Exposition& out) const {
  out.Counter("coordinator_loads_total", "Loads that have ended.");
  for (const auto& [outcome, count] : by_outcome_) out.Add(count, {{"outcome", outcome}});
  out.Counter("coordinator_limited_loads_total",
              "Successful loads, by the stage that limited them.");
  for (const auto& [stage, count] : by_limit_) out.Add(count, {{"limited_by", stage}});
  out.Histogram("coordinator_load_duration_seconds", "The time that successful loads took.",
                seconds_);
  bytes_.AddTo(out.Counter("coordinator_read_bytes_total",
                           "Bytes that the hosts of successful loads took in."));
  out.Gauge("coordinator_last_load_bytes_per_second",
            "The weights put on all devices by the last successful load, over its duration.")
      .Add(last_rate_);
  out.Counter("coordinator_retries_total", "What had to be done again.")
      .Add(reassigned_blocks_, {{"kind", "reassigned_block"}})
      .Add(replaced_workers_, {{"kind", "replaced_worker"}})
      .Add(corrupt_messages_, {{"kind", "corrupt_message"}});
}

}  // namespace weightlift
