// A ResidentModel as the source of another load.
#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "worker/resident/resident_model.h"

namespace weightlift {

std::shared_ptr<const HostShards> ResidentModel::host_shards() const {
  const std::scoped_lock lock(mutex_);
  return host_shards_;
}

// A device is dirty before its owner can write to it, and is clean again only after AwaitReaders.
// So the second check sees whatever happened in between.
absl::Status ResidentModel::ReadForPeers(
    absl::FunctionRef<absl::Status(std::span<const Address>)> use) {
  std::vector<Address> regions;
  {
    const std::scoped_lock lock(mutex_);
    WL_RETURN_IF_ERROR(CheckReadable());
    for (const Slot& slot : slots_) {
      regions.push_back(slot.region == nullptr ? 0 : slot.region->address());
    }
    ++readers_;
  }
  const absl::Cleanup done = [&] {
    const std::scoped_lock lock(mutex_);
    if (--readers_ == 0) changed_.notify_all();
  };
  WL_RETURN_IF_ERROR(use(regions));
  const std::scoped_lock lock(mutex_);
  return CheckReadable();
}

absl::Status ResidentModel::CheckReadable() const {
  if (stage_ != Stage::kCommitted) {
    return absl::FailedPreconditionError(absl::StrCat(Label(), " is not resident"));
  }
  if (std::ranges::any_of(slots_, [](const Slot& slot) { return slot.dirty || slot.busy; })) {
    return absl::FailedPreconditionError(
        absl::StrCat(Label(), " has been attached in mode own, and may have changed"));
  }
  return absl::OkStatus();
}

void ResidentModel::AwaitReaders() {
  Lock lock(mutex_);
  changed_.wait(lock, [&] { return readers_ == 0; });
}

}  // namespace weightlift
