// Reloading one device of a ResidentModel from storage.
#include <algorithm>
#include <new>
#include <utility>

#include "base/status.h"
#include "base/units.h"
#include "loader/pipeline/pipeline.h"
#include "worker/resident/resident_model.h"

namespace weightlift {

uint64_t ResidentModel::StagingShare() const {
  return std::max(kPageBytes, host_shards_->plan().plan().options().staging_bytes / slots_.size());
}

bool ResidentModel::MayReload() const {
  const uint64_t running = std::ranges::count_if(slots_, &Slot::busy);
  return running < host_shards_->plan().plan().options().staging_bytes / StagingShare();
}

absl::Status ResidentModel::Reload(Lock& lock, uint32_t device, const std::stop_token& stop) {
  const std::stop_source cancel;
  const auto request = [&] { cancel.request_stop(); };
  const std::stop_callback on_stop(stop, request);
  const std::stop_callback on_drop(dropped_.get_token(), request);
  Slot& slot = slots_[device];
  slot.busy = true;
  lock.unlock();
  absl::Status status;
  try {
    status = Refill(device, cancel.get_token());
  } catch (const std::bad_alloc&) {
    status = absl::ResourceExhaustedError("the worker is out of memory");
  }
  lock.lock();
  slot.busy = false;
  slot.staging_bytes = 0;
  // A device that is only sealed still serves readers.
  slot.reload_error = slot.dirty ? status.message() : "";
  // After a failure the room stays reserved, so that another try can succeed.
  slot.promised_bytes = slot.region == nullptr ? slot.bytes : 0;
  Changed();
  return status;
}

absl::Status ResidentModel::Refill(uint32_t device, const std::stop_token& stop) {
  const auto update = [&](const auto& change) {
    const std::scoped_lock lock(mutex_);
    change(slots_[device]);
    Changed();
  };
  const auto promise_all = [](Slot& slot) { slot.promised_bytes = slot.bytes; };

  const HostPlan plan = host_shards_->plan().OfDevice(device, StagingShare());
  WL_ASSIGN_OR_RETURN(const auto files,
                      host_shards_->origins().Reopen(host_shards_->storage(), plan.files()));
  if (stop.stop_requested()) return absl::CancelledError("it was cancelled");

  // Never the old memory, since its last user may still have it mapped.
  std::unique_ptr<Region> old;
  update([&](Slot& slot) {
    old = std::move(slot.region);
    promise_all(slot);
    slot.staging_bytes = plan.staging().bytes();
    slot.dirty = true;
  });
  AwaitReaders();
  old.reset();

  Fallbacks fallbacks;
  Progress progress;
  WL_ASSIGN_OR_RETURN(Weights weights,
                      Weights::Allocate(plan, std::span(host_.devices).subspan(device, 1),
                                        Sharing::kShareable, fallbacks, progress, stop));
  update([](Slot& slot) { slot.promised_bytes = 0; });
  const auto read =
      RunPipeline({host_shards_->storage(), files, weights, progress, fallbacks, stop});
  update([&](Slot& slot) {
    if (!read.ok()) return promise_all(slot);
    slot.region = weights.TakeRegion(0);
    slot.dirty = slot.sealed = false;
  });
  return read.status();
}

}  // namespace weightlift
