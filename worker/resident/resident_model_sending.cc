// A residence as the source of another load.
#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "worker/resident/resident_model.h"

namespace weightlift {

std::shared_ptr<const Holding> Residence::holding() const {
  const std::scoped_lock lock(mutex_);
  return holding_;
}

// A device is dirty before its owner can write to it, and is clean again only after AwaitBorrowers.
// So the second check sees whatever happened in between.
absl::Status Residence::Lend(absl::FunctionRef<absl::Status(std::span<const Address>)> use) {
  std::vector<Address> regions;
  {
    const std::scoped_lock lock(mutex_);
    WL_RETURN_IF_ERROR(CheckLendable());
    for (const Slot& slot : slots_) {
      regions.push_back(slot.region == nullptr ? 0 : slot.region->address());
    }
    ++borrowers_;
  }
  const absl::Cleanup done = [&] {
    const std::scoped_lock lock(mutex_);
    if (--borrowers_ == 0) changed_.notify_all();
  };
  WL_RETURN_IF_ERROR(use(regions));
  const std::scoped_lock lock(mutex_);
  return CheckLendable();
}

absl::Status Residence::CheckLendable() const {
  if (stage_ != Stage::kCommitted) {
    return absl::FailedPreconditionError(absl::StrCat(Label(), " is not resident"));
  }
  if (std::ranges::any_of(slots_, [](const Slot& slot) { return slot.dirty || slot.busy; })) {
    return absl::FailedPreconditionError(
        absl::StrCat(Label(), " has been attached in mode own, and may have changed"));
  }
  return absl::OkStatus();
}

void Residence::AwaitBorrowers() {
  Lock lock(mutex_);
  changed_.wait(lock, [&] { return borrowers_ == 0; });
}

}  // namespace weightlift
