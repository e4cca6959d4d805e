// The life cycle of a ResidentModel. Leases, reloading and sending each have a file beside this.
#include "worker/resident/resident_model.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "loader/plan/name_history.h"

namespace weightlift {

ResidentModel::ResidentModel(const Host& host, const internal::LoadRecord& record,
                             AttachTimeouts timeouts, std::function<void()> changed)
    : host_(host),
      name_(record.request().name()),
      version_(record.version()),
      order_(record.order()),
      timeouts_(timeouts),
      on_change_(std::move(changed)) {}

ResidentModel::Stage ResidentModel::stage() const {
  const std::scoped_lock lock(mutex_);
  return stage_;
}

bool ResidentModel::could_mix() const {
  const std::scoped_lock lock(mutex_);
  return could_mix_;
}

std::optional<ResidentModel::Usage> ResidentModel::usage() const {
  const std::scoped_lock lock(mutex_);
  if (slots_.empty()) return std::nullopt;
  Usage usage{.retired = retired_};
  for (const Slot& slot : slots_) {
    usage.device_bytes.push_back(slot.bytes);
    usage.promised.device_bytes.push_back(slot.promised_bytes);
    usage.promised.staging_bytes += slot.staging_bytes;
    usage.clients += slot.holders.size();
    usage.dirty = usage.dirty || slot.dirty;
    if (usage.reload_error.empty()) usage.reload_error = slot.reload_error;
  }
  return usage;
}

void ResidentModel::Adopt(std::unique_ptr<HostShards> host_shards) {
  const std::scoped_lock lock(mutex_);
  slots_ = std::vector<Slot>(host_.devices.size());
  for (uint32_t device = 0; device < slots_.size(); ++device) {
    slots_[device].region = host_shards->TakeRegion(device);
    slots_[device].bytes = host_shards->plan().devices()[device].bytes;
  }
  host_shards_ = std::move(host_shards);
  stage_ = std::max(stage_, Stage::kStaged);
}

void ResidentModel::Commit(const internal::LoadRecord& record) {
  const std::scoped_lock lock(mutex_);
  weights_id_ = WeightsId(record);
  could_mix_ = CouldMix(record);
  if (stage_ == Stage::kStaged) stage_ = Stage::kCommitted;
  changed_.notify_all();
}

void ResidentModel::Drop() {
  const std::scoped_lock lock(mutex_);
  stage_ = Stage::kDropped;
  dropped_.request_stop();
  changed_.notify_all();
}

void ResidentModel::Abandon() {
  Drop();
  const std::scoped_lock lock(mutex_);
  for (Slot& slot : slots_) slot.holders.clear();
  changed_.notify_all();
}

void ResidentModel::Release() {
  const auto leased = [](const Slot& slot) { return !slot.holders.empty(); };
  const auto idle = [&](const Slot& slot) { return slot.bytes > 0 && !slot.busy && !leased(slot); };
  AwaitReaders();
  Lock lock(mutex_);
  ForgetHungUp();
  while (true) {
    if (const auto slot = std::ranges::find_if(slots_, idle); slot != slots_.end()) {
      std::unique_ptr<Region> region = std::move(slot->region);
      lock.unlock();
      region.reset();
      lock.lock();
      *slot = {};
      Changed();
      continue;
    }
    if (std::ranges::none_of(slots_, &Slot::busy)) {
      if (std::ranges::none_of(slots_, leased)) break;
      if (!std::exchange(retired_, true)) Changed();
    }
    changed_.wait(lock);
  }
  const std::shared_ptr<const HostShards> host_shards = std::move(host_shards_);
  lock.unlock();
}

std::string ResidentModel::Label() const {
  return absl::StrCat("version ", version_, " of ", Quote(name_));
}

void ResidentModel::Changed() {
  changed_.notify_all();
  on_change_();
}

}  // namespace weightlift
