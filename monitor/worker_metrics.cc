#include "monitor/worker_metrics.h"

#include <algorithm>

#include "base/totals.h"
#include "monitor/device_use.h"

namespace weightlift {
namespace {

constexpr absl::Duration kRateWindow = absl::Seconds(3);

BytesBySource BytesTakenIn() {
  const ProcessTotals& totals = Totals();
  return {.page_cache = totals.cached_bytes,
          .direct = totals.direct_bytes,
          .buffered = totals.buffered_bytes,
          .remote = totals.remote_bytes,
          .peer = totals.received_bytes};
}

}  // namespace

void WorkerMetrics::Observe(const internal::WorkerMessage& message, absl::Time now) {
  const std::scoped_lock lock(mutex_);
  if (message.has_staged() && timed_.insert(message.staged().load()).second) {
    seconds_.Observe(message.staged().report().seconds());
  }
  if (!message.has_state()) return;
  const auto& load_tasks = message.state().load_tasks();
  devices_ = DeviceUsesOf(message.state());
  programs_ = 0;
  for (const internal::LoadTaskState& load_task : load_tasks) programs_ += load_task.clients();
  std::erase_if(timed_, [&](uint64_t load) {
    return std::ranges::count(load_tasks, load, &internal::LoadTaskState::load) == 0;
  });
  readings_.push_back({.time = now, .bytes = BytesTakenIn().Sum()});
  while (readings_.size() > 1 && readings_[1].time < now - kRateWindow) readings_.pop_front();
}

void WorkerMetrics::ObserveConnection(bool registered) {
  const std::scoped_lock lock(mutex_);
  if (registered && !registered_) ++registrations_;
  registered_ = registered;
}

double WorkerMetrics::Rate(absl::Time now) const {
  const Reading& first = readings_.front();
  return static_cast<double>(BytesTakenIn().Sum() - first.bytes) /
         absl::ToDoubleSeconds(std::max(now - first.time, kRateWindow));
}

void WorkerMetrics::AddTo(Exposition& out, absl::Time now) const {
  const std::scoped_lock lock(mutex_);
  if (readings_.empty()) return;
  const ProcessTotals& totals = Totals();
  BytesTakenIn().AddTo(
      out.Counter("worker_read_bytes_total", "Bytes taken in from storage and from peers."));
  out.Counter("worker_sent_bytes_total", "Bytes of weights sent to peers.")
      .Add(totals.sent_bytes.load());
  out.Gauge("worker_read_bytes_per_second", "Bytes taken in, over the last few seconds.")
      .Add(Rate(now));
  out.Histogram("worker_load_duration_seconds",
                "The time to allocate and fill this worker's part of a load.", seconds_);
  out.Counter("worker_retries_total", "What had to be done again.")
      .Add(totals.request_retries.load(), {{"kind", "request"}})
      .Add(totals.corrupt_messages.load(), {{"kind", "corrupt_message"}})
      .Add(std::max<uint64_t>(registrations_, 1) - 1, {{"kind", "reconnection"}});
  out.Gauge("worker_resident_bytes", "Device memory held by committed versions.");
  for (const auto& [name, use] : devices_) out.Add(use.resident_bytes, {{"device", name}});
  out.Gauge("worker_reserved_bytes", "Device memory taken for loads that have yet to commit.");
  for (const auto& [name, use] : devices_) out.Add(use.reserved_bytes, {{"device", name}});
  out.Gauge("worker_attached_programs", "Attachments to resident weights.").Add(programs_);
  out.Gauge("worker_connected", "1 while it is registered with its coordinator.").Add(registered_);
}

}  // namespace weightlift
