// Leases and exclusive locks on a ResidentModel's devices.
#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "worker/resident/resident_model.h"

namespace weightlift {
namespace {

absl::Status ShuttingDown() { return absl::UnavailableError("the worker is shutting down"); }

}  // namespace

absl::StatusOr<Grant> ResidentModel::Attach(uint32_t device, Access access, const Peer& peer,
                                            const std::stop_token& stop) {
  Grant grant{.version = version_};  // Before the lock, which its lease takes in order to end.
  Lock lock(mutex_);
  if (!changed_.wait_for(lock, stop, absl::ToChronoNanoseconds(timeouts_.commit),
                         [&] { return stage_ >= Stage::kCommitted; })) {
    if (stop.stop_requested()) return ShuttingDown();
    return absl::NotFoundError(
        absl::StrCat(Label(), " is loaded on this worker, but has not been committed"));
  }
  WL_RETURN_IF_ERROR(AwaitTurn(lock, device, access, peer, stop));

  if (Slot& slot = slots_[device]; slot.bytes > 0) {
    // An export that fails may still have sealed some buffers.
    if (access == Access::kRead) slot.sealed = host_shards_->plan().kind() == DeviceKind::kCpu;
    WL_ASSIGN_OR_RETURN(grant.buffers, slot.region->Export(access));
    slot.dirty = access == Access::kWrite;
  }
  grant.weights_id = weights_id_;
  grant.lease = AddHolder(device, access, peer);
  const std::shared_ptr<const HostShards> host_shards = host_shards_;
  lock.unlock();
  grant.description = {host_shards, &host_shards->Describe(device)};
  return grant;
}

absl::Status ResidentModel::AwaitTurn(Lock& lock, uint32_t device, Access access, const Peer& peer,
                                      const std::stop_token& stop) {
  const auto dropped = [&] { return stage_ == Stage::kDropped; };
  bool waited_for_lease = false;
  while (true) {
    if (stop.stop_requested()) return ShuttingDown();
    ForgetHungUp();
    if (dropped() && (slots_.empty() || slots_[device].holders.empty())) {
      return absl::AbortedError(absl::StrCat(Label(), " has been unloaded"));
    }
    if (exclusive_locks_ > 0) {
      return absl::FailedPreconditionError(
          absl::StrCat(Label(), " is being replaced; attach again when the new version is ready"));
    }
    if (peer.has_hung_up()) return absl::UnavailableError("the program has gone");

    const Slot& slot = slots_[device];
    if (absl::Status conflict = Conflict(device, access); !conflict.ok()) {
      if (std::exchange(waited_for_lease, true)) return conflict;
      changed_.wait_for(lock, stop, absl::ToChronoNanoseconds(timeouts_.lease),
                        [&] { return Conflict(device, access).ok(); });
    } else if (!slot.busy && !slot.dirty && (!slot.sealed || access == Access::kRead)) {
      return absl::OkStatus();
    } else if (slot.busy || !MayReload()) {
      changed_.wait(lock, stop, [&] { return dropped() || (!slot.busy && MayReload()); });
    } else if (const absl::Status loaded = Reload(lock, device, stop);
               !loaded.ok() && !dropped() && !stop.stop_requested()) {
      return absl::FailedPreconditionError(
          absl::StrCat(Label(), " has to be reloaded on ", host_.devices[device]->info().name,
                       " after an earlier program's use, but that failed: ", loaded.message()));
    }
  }
}

absl::Status ResidentModel::Conflict(uint32_t device, Access access) const {
  const std::list<Holder>& holders = slots_[device].holders;
  if (holders.empty()) return absl::OkStatus();
  const bool owned = holders.front().access == Access::kWrite;
  if (!owned && access == Access::kRead) return absl::OkStatus();
  std::vector<std::string> who;
  for (const Holder& holder : holders) who.push_back(holder.peer.who);
  return absl::FailedPreconditionError(absl::StrCat(
      Label(), " on ", host_.devices[device]->info().name, " is attached in mode ",
      owned ? "own" : "read", " by ", ListSome(who), "; mode own needs it for one program alone"));
}

Hold ResidentModel::AddHolder(uint32_t device, Access access, const Peer& peer) {
  const uint64_t id = ++last_holder_;
  slots_[device].holders.push_back({.id = id, .access = access, .peer = peer});
  Changed();
  return Hold([self = shared_from_this(), device, id] {
    const std::scoped_lock lock(self->mutex_);
    const auto is_mine = [id](const Holder& holder) { return holder.id == id; };
    if (self->slots_[device].holders.remove_if(is_mine) > 0) self->Changed();
  });
}

// The server may not have seen a hang-up yet that the next program already knows of.
void ResidentModel::ForgetHungUp() {
  const auto gone = [](const Holder& holder) { return holder.peer.has_hung_up(); };
  for (Slot& slot : slots_) {
    if (slot.holders.remove_if(gone) > 0) Changed();
  }
}

absl::StatusOr<Hold> ResidentModel::LockExclusive(const std::stop_token& stop) {
  Lock lock(mutex_);
  std::vector<std::string> who;
  const auto unleased = [&] {
    ForgetHungUp();
    who.clear();
    for (const Slot& slot : slots_) {
      for (const Holder& holder : slot.holders) who.push_back(holder.peer.who);
    }
    return who.empty();
  };
  if (!changed_.wait_for(lock, stop, absl::ToChronoNanoseconds(timeouts_.lease), unleased)) {
    return absl::FailedPreconditionError(
        absl::StrCat("cannot replace ", Label(), " while it is attached, by ", ListSome(who),
                     "; end those programs, or load without --replace"));
  }
  ++exclusive_locks_;
  return Hold([self = shared_from_this()] {
    const std::scoped_lock ending(self->mutex_);
    --self->exclusive_locks_;
  });
}

}  // namespace weightlift
