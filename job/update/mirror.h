#pragma once

#include <array>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "job/update/published_source.h"
#include "job/update/slices.h"
#include "job/update/wire.h"
#include "loader/live/live_storage.h"

namespace weightlift {

// A subscriber's copy of its slices, in host memory. A version is staged here, committed from here,
// and relayed from here, and is then the base of the next one's deltas. Each chunk has its own
// version, so a fetch that is cut short spoils nothing. Thread-safe, with one fetch at a time.
class Mirror {
 public:
  static absl::StatusOr<std::shared_ptr<Mirror>> Create(
      std::shared_ptr<const PublishedVersion::Layout> layout, std::span<const Slice> slices,
      bool allow_overflow);

  const PublishedVersion::Layout& layout() const { return *layout_; }
  const SlicePlan& plan() const { return plan_; }
  // Equal for mirrors that can relay to each other.
  uint64_t view() const { return view_; }
  bool allow_overflow() const { return allow_overflow_; }
  // The plan's file. It may be read once a fetch is whole, and until the next begins.
  std::span<const std::byte> bytes() const { return memory_.span().first(plan_.file_bytes); }

  // Returns the version that was last whole, or 0.
  uint64_t BeginFetch(uint64_t version);
  void EndFetch();
  // The chunks that the fetch lacks, each with its base.
  std::vector<internal::WantedChunk> Missing();
  // False if the result does not have that hash. The chunk then has no base.
  bool Accept(const internal::UpdateReply::Chunk& sent, std::span<const std::byte> payload,
              bool relayed);
  // Of the fetch so far.
  internal::UpdateReport report();

  // Whether anyone has pulled from it during this fetch or the last.
  bool is_followed();

  // Sends the chunks as they arrive. ABORTED if they will not.
  absl::Status Relay(const internal::UpdateRequest::Pull& pull, MessageStream& stream);

 private:
  // What a chunk's bytes are.
  struct State {
    uint64_t version = 0;
    uint64_t hash = 0;
    // If it came as a delta, that and the hash of its base.
    bool has_delta = false;
    uint64_t base_hash = 0;
    std::vector<std::byte> delta;
  };

  Mirror(std::shared_ptr<const PublishedVersion::Layout> layout, SlicePlan plan,
         bool allow_overflow, HostMemory memory);

  std::span<std::byte> BytesOf(uint32_t index) const {
    return memory_.span().subspan(plan_.chunks[index].at, plan_.chunks[index].bytes);
  }
  std::mutex& LockOf(uint32_t index) { return chunk_locks_[index % chunk_locks_.size()]; }
  // The arrivals from `first` on, or none if there are none for a while.
  absl::StatusOr<std::vector<uint32_t>> AwaitArrivals(uint64_t fetch, size_t first,
                                                      const std::stop_token& stop);
  absl::Status RelayChunk(uint64_t version, const internal::WantedChunk& wanted,
                          std::vector<std::byte>& buffer, MessageStream& stream);

  const std::shared_ptr<const PublishedVersion::Layout> layout_;
  const SlicePlan plan_;
  const bool allow_overflow_;
  const HostMemory memory_;
  uint64_t view_ = 0;

  // Each guards some chunks' bytes and states, and is never held across the network.
  std::array<std::mutex, 61> chunk_locks_;
  std::vector<State> states_;

  std::mutex mutex_;
  std::condition_variable_any arrived_;
  uint64_t fetches_ = 0;
  bool is_fetching_ = false;
  uint64_t followed_until_ = 0;  // In fetches.
  uint64_t version_ = 0;
  uint64_t whole_version_ = 0;
  std::vector<uint32_t> arrivals_;
  internal::UpdateReport report_;
};

}  // namespace weightlift
