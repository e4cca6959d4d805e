#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "worker/load/host_shards.h"

namespace weightlift {

// The times that an attach waits for a state that is about to change, before it refuses.
struct AttachTimeouts {
  // For a pinned version that other hosts have already committed.
  absl::Duration commit = absl::Seconds(5);
  // For a lease in the way. A killed program closes its socket only after it has unmapped its
  // memory.
  absl::Duration lease = absl::Milliseconds(500);
};

// A program that asks for weights.
struct Peer {
  // For messages: "process 71 of user 1000".
  std::string who;
  // Does not block. Called from any thread, for as long as the program's Hold lasts.
  std::function<bool()> has_hung_up;
};

// A hold on resident weights: a program's lease, or an exclusive lock that keeps programs out. It
// lasts until it is destroyed, which may be after the worker is.
class Hold {
 public:
  Hold() = default;
  explicit Hold(std::function<void()> end) : end_(std::move(end)) {}
  Hold(Hold&& other) noexcept : end_(std::exchange(other.end_, nullptr)) {}
  Hold& operator=(Hold&& other) noexcept {
    std::swap(end_, other.end_);
    return *this;
  }
  ~Hold() {
    if (held()) end_();
  }

  bool held() const { return end_ != nullptr; }

 private:
  std::function<void()> end_;
};

// The result of an attach: the lease, and what the program needs to map one device's shards.
struct Grant {
  Hold lease;
  uint64_t version = 0;
  uint64_t weights_id = 0;
  std::vector<SharedBuffer> buffers;
  // From HostShards::Describe.
  std::shared_ptr<const std::string> description;
};

// The memory of one load task from the moment that it is staged, and the leases on it, device by
// device. Thread-safe, and owned by shared_ptr. It neither reads nor frees under its lock.
class ResidentModel : public std::enable_shared_from_this<ResidentModel> {
 public:
  enum class Stage : uint8_t { kLoading, kStaged, kCommitted, kDropped };

  // The memory and the clients of a resident model, for the worker's state.
  struct Usage {
    std::vector<uint64_t> device_bytes;
    // What devices that are being reloaded, or have to be, will take from the free memory.
    Footprint promised;
    uint32_t clients = 0;
    bool dirty = false;
    // Why a dirty device could not be reloaded, if the last try failed.
    std::string reload_error;
    // Dropped, with nothing left but what programs hold.
    bool retired = false;
  };

  // `changed` is called when the usage has changed. Neither it nor `host` is used once Release has
  // returned.
  ResidentModel(const Host& host, const internal::LoadRecord& record, AttachTimeouts timeouts,
                std::function<void()> changed);

  const std::string& name() const { return name_; }
  uint64_t version() const { return version_; }
  uint64_t order() const { return order_; }
  Stage stage() const;
  // From the commit on: see CouldMix.
  bool could_mix() const;
  // Nothing before Adopt.
  std::optional<Usage> usage() const;

  // Takes over host shards that have been filled.
  void Adopt(std::unique_ptr<HostShards> host_shards);
  // `record` is the one that it was prepared with.
  void Commit(const internal::LoadRecord& record);
  // Cancels any reload. Only a device that is still leased can be attached to from now on.
  void Drop();
  // Drops, and forgets all leases. Programs keep their mappings.
  void Abandon();
  // After Drop. Frees each device as soon as it has no lease, and returns when all are free.
  void Release();

  // Leases a device, which is first reloaded if need be. Not before Adopt or Drop.
  // ABORTED: it is dropped and nobody holds it. NOT_FOUND: its commit did not come.
  // FAILED_PRECONDITION: a lease conflicts, it is locked exclusively, or it cannot be reloaded.
  // UNAVAILABLE: `stop` was requested or the peer has gone. Else the errors of Region::Export.
  absl::StatusOr<Grant> Attach(uint32_t device, Access access, const Peer& peer,
                               const std::stop_token& stop);

  // Refuses attaches while the result lasts. FAILED_PRECONDITION if there is a lease.
  absl::StatusOr<Hold> LockExclusive(const std::stop_token& stop);

  // Null before Adopt and after Release.
  std::shared_ptr<const HostShards> host_shards() const;

  // Lets `use` copy from the devices' regions. FAILED_PRECONDITION unless they were committed and
  // as loaded from its start to its end. It keeps no program waiting.
  absl::Status ReadForPeers(absl::FunctionRef<absl::Status(std::span<const Address>)> use);

 private:
  // One program's lease on a device.
  struct Holder {
    uint64_t id = 0;
    Access access = Access::kRead;
    Peer peer;
  };

  // One device's memory and leases.
  struct Slot {
    // Null if the device's shards are all empty, or reloading it has failed.
    std::unique_ptr<Region> region;
    uint64_t bytes = 0;
    // Those of `bytes` that are not allocated just now, and the staging of a reload.
    uint64_t promised_bytes = 0;
    uint64_t staging_bytes = 0;
    std::list<Holder> holders;
    bool dirty = false;
    bool sealed = false;
    std::string reload_error;
    // A thread is reloading it, without the lock.
    bool busy = false;
  };

  using Lock = std::unique_lock<std::mutex>;

  // All of these need the lock.
  std::string Label() const;
  void Changed();
  void ForgetHungUp();
  absl::Status AwaitTurn(Lock& lock, uint32_t device, Access access, const Peer& peer,
                         const std::stop_token& stop);
  absl::Status Conflict(uint32_t device, Access access) const;
  Hold AddHolder(uint32_t device, Access access, const Peer& peer);
  absl::Status CheckReadable() const;
  uint64_t StagingShare() const;
  bool MayReload() const;
  absl::Status Reload(Lock& lock, uint32_t device, const std::stop_token& stop);

  // Without the lock, while the slot is busy.
  absl::Status Refill(uint32_t device, const std::stop_token& stop);

  // Waits for the ReadForPeers calls in flight, so that memory may be freed. Without the lock, and
  // only once no new one can start.
  void AwaitReaders();

  const Host& host_;
  const std::string name_;
  const uint64_t version_;
  const uint64_t order_;
  const AttachTimeouts timeouts_;
  const std::function<void()> on_change_;
  std::stop_source dropped_;

  mutable std::mutex mutex_;
  std::condition_variable_any changed_;
  Stage stage_ = Stage::kLoading;
  uint64_t weights_id_ = 0;
  bool could_mix_ = false;
  std::shared_ptr<const HostShards> host_shards_;
  std::vector<Slot> slots_;
  uint64_t last_holder_ = 0;
  int exclusive_locks_ = 0;
  int readers_ = 0;
  bool retired_ = false;
};

}  // namespace weightlift
