#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "job/update/wire.h"
#include "loader/device/host_memory.h"
#include "loader/live/live_storage.h"

namespace weightlift {

// The versions that one rank of a publisher keeps in host memory, and its answers to pulls of them.
// Thread-safe, with one Take at a time.
class Snapshots {
 public:
  // `keep` is at least 2. One older version stays too while it is being pulled, so that a
  // subscriber that is slower than the trainer still gets one.
  explicit Snapshots(uint32_t keep) : keep_(keep) {}

  // Copies those ranges of `live`.
  absl::Status Take(const LiveStorage& live, const internal::SnapshotOrder& order);
  // For a version that some other rank could not take.
  void Drop(uint64_t version);
  // 0 if there is none.
  uint64_t oldest() const;

  // NOT_FOUND if the version is not kept, or is dropped meanwhile.
  absl::Status Serve(const internal::UpdateRequest::Pull& pull, MessageStream& stream);

 private:
  // One version. Its bytes have the offsets that they had among the live tensors.
  struct Snapshot {
    uint64_t layout = 0;
    std::shared_ptr<HostMemory> memory;
    int pulls = 0;
  };
  // What a connection packs chunks in.
  struct Buffers {
    std::vector<std::byte> uncast;
    std::vector<std::byte> next;
    std::vector<std::byte> base;
    std::vector<std::byte> delta;
  };

  // Returns memory of that layout that nobody reads any more, or null.
  std::shared_ptr<HostMemory> MakeRoom(uint64_t layout);
  // Null unless it is kept, in the layout of the version `like`.
  std::shared_ptr<const HostMemory> Find(uint64_t version, uint64_t like) const;
  void CountPull(uint64_t version, int change);
  absl::Status ServeChunk(const internal::UpdateRequest::Pull& pull,
                          const internal::WantedChunk& chunk, Buffers& buffers,
                          MessageStream& stream) const;

  const uint32_t keep_;
  mutable std::mutex mutex_;
  std::map<uint64_t, Snapshot> kept_;  // By version.
};

absl::Status NoLongerKept(uint64_t version);

}  // namespace weightlift
