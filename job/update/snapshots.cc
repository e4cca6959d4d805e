#include "job/update/snapshots.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/numeric/int128.h"
#include "absl/strings/str_cat.h"
#include "base/parallel.h"
#include "base/status.h"
#include "job/update/delta.h"
#include "loader/cast/cast.h"

namespace weightlift {
namespace {

using internal::WantedChunk;

constexpr uint64_t kCopyStepBytes = 8 * kMiB;
constexpr int kMostCopyThreads = 8;

Cast CastOf(const WantedChunk& chunk) {
  return {static_cast<Float>(chunk.cast_from()), static_cast<Float>(chunk.cast_to())};
}

bool LiesWithin(const WantedChunk& chunk, uint64_t bytes) {
  const uint64_t width = chunk.element_bytes();
  if (chunk.shape_size() != chunk.strides_size() || !std::has_single_bit(width) || width > 8 ||
      std::max(chunk.cast_from(), chunk.cast_to()) > static_cast<uint32_t>(Float::kBF16) ||
      (!CastOf(chunk).none() && CastOf(chunk).unit() != width)) {
    return false;
  }
  absl::uint128 end = absl::uint128(chunk.offset()) + width;
  absl::uint128 size = width;
  for (int dim = 0; dim < chunk.shape_size(); ++dim) {
    size *= chunk.shape(dim);
    if (size == 0 || size > 2 * kUpdateChunkBytes) return false;
    end += absl::uint128(chunk.shape(dim) - 1) * chunk.strides(dim) * width;
  }
  return end <= bytes;
}

// Gives whether the cast has overflowed. It copies, so that a slow reader keeps no snapshot alive.
absl::StatusOr<bool> Pack(const HostMemory& memory, const WantedChunk& chunk,
                          std::vector<std::byte>& uncast, std::vector<std::byte>& packed) {
  if (!LiesWithin(chunk, memory.span().size()))
    return absl::DataLossError("a request is for bytes that are not published");
  const LiveView view = {
      .address = reinterpret_cast<Address>(memory.span().data() + chunk.offset()),
      .element_bytes = chunk.element_bytes(),
      .shape = {chunk.shape().begin(), chunk.shape().end()},
      .strides = {chunk.strides().begin(), chunk.strides().end()}};
  const Cast cast = CastOf(chunk);
  packed.resize(cast.ResultBytes(view.bytes()));
  std::vector<std::byte>& first = cast.none() ? packed : uncast;
  first.resize(view.bytes());
  WL_RETURN_IF_ERROR(view.Read(0, first));
  return !cast.none() && CastBytes(cast, uncast.data(), uncast.size(), packed.data());
}

}  // namespace

absl::Status NoLongerKept(uint64_t version) {
  return absl::NotFoundError(
      absl::StrCat("the publisher no longer keeps version ", version,
                   "; take the newest, or give the publisher a larger `keep`"));
}

std::shared_ptr<HostMemory> Snapshots::MakeRoom(uint64_t layout) {
  std::vector<Snapshot> dropped;  // Unmapped after the lock is released.
  const std::scoped_lock lock(mutex_);
  bool has_spared = false;
  auto old = kept_.begin();
  for (size_t left = kept_.size(); left >= keep_; --left) {
    if (old->second.pulls > 0 && !std::exchange(has_spared, true)) {
      ++old;
    } else {
      dropped.push_back(std::move(old->second));
      old = kept_.erase(old);
    }
  }
  const auto spare = std::ranges::find_if(dropped, [&](const Snapshot& one) {
    return one.layout == layout && one.memory.use_count() == 1;
  });
  return spare == dropped.end() ? nullptr : spare->memory;
}

absl::Status Snapshots::Take(const LiveStorage& live, const internal::SnapshotOrder& order) {
  std::vector<std::pair<uint64_t, uint64_t>> steps;
  uint64_t total = 0;
  for (int i = 0; i < order.offsets_size(); ++i) {
    total += order.sizes(i);
    for (uint64_t done = 0; done < order.sizes(i); done += kCopyStepBytes) {
      steps.emplace_back(order.offsets(i) + done, std::min(order.sizes(i) - done, kCopyStepBytes));
    }
  }
  std::shared_ptr<HostMemory> memory = MakeRoom(order.layout());
  if (memory == nullptr) {
    WL_ASSIGN_OR_RETURN(HostMemory fresh,
                        HostMemoryFor("a snapshot of the shards", live.bytes(), total));
    memory = std::make_shared<HostMemory>(std::move(fresh));
  }
  WL_RETURN_IF_ERROR(
      ParallelFor(steps.size(), std::min(UsableCores(), kMostCopyThreads), [&](size_t i) {
        return live.Read(steps[i].first, memory->span().subspan(steps[i].first, steps[i].second));
      }));
  const std::scoped_lock lock(mutex_);
  kept_[order.version()] = {order.layout(), std::move(memory)};
  return absl::OkStatus();
}

void Snapshots::Drop(uint64_t version) {
  const std::scoped_lock lock(mutex_);
  kept_.erase(version);
}

uint64_t Snapshots::oldest() const {
  const std::scoped_lock lock(mutex_);
  return kept_.empty() ? 0 : kept_.begin()->first;
}

std::shared_ptr<const HostMemory> Snapshots::Find(uint64_t version, uint64_t like) const {
  const std::scoped_lock lock(mutex_);
  const auto found = kept_.find(version);
  const auto other = kept_.find(like);
  if (found == kept_.end() || other == kept_.end() || found->second.layout != other->second.layout)
    return nullptr;
  // Its end passes through the lock, so that MakeRoom's count of users comes after all their reads.
  return {found->second.memory.get(), [this, memory = found->second.memory](const HostMemory*) {
            const std::scoped_lock passed(mutex_);
          }};
}

void Snapshots::CountPull(uint64_t version, int change) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = kept_.find(version); found != kept_.end()) found->second.pulls += change;
}

absl::Status Snapshots::ServeChunk(const internal::UpdateRequest::Pull& pull,
                                   const WantedChunk& chunk, Buffers& buffers,
                                   MessageStream& stream) const {
  std::shared_ptr<const HostMemory> memory = Find(pull.version(), pull.version());
  if (memory == nullptr) return NoLongerKept(pull.version());
  WL_ASSIGN_OR_RETURN(const bool overflows,
                      Pack(*std::exchange(memory, nullptr), chunk, buffers.uncast, buffers.next));
  if (overflows && !pull.allow_overflow()) {
    internal::UpdateReply reply;
    reply.set_overflow(chunk.index());
    return stream.Send(reply.SerializeAsString());
  }
  const uint64_t hash = HashOfChunk(buffers.next);
  if (chunk.base_version() != 0 && hash == chunk.base_hash())
    return SendChunk(stream, chunk.index(), hash, true, {});
  bool is_delta = false;
  if (memory = Find(chunk.base_version(), pull.version()); memory != nullptr) {
    WL_RETURN_IF_ERROR(
        Pack(*std::exchange(memory, nullptr), chunk, buffers.uncast, buffers.base).status());
    is_delta = EncodeDelta(buffers.base, buffers.next,
                           CastOf(chunk).ResultBytes(chunk.element_bytes()), buffers.delta);
  }
  return SendChunk(stream, chunk.index(), hash, is_delta, is_delta ? buffers.delta : buffers.next);
}

absl::Status Snapshots::Serve(const internal::UpdateRequest::Pull& pull, MessageStream& stream) {
  CountPull(pull.version(), 1);
  const absl::Cleanup uncount = [&] { CountPull(pull.version(), -1); };
  Buffers buffers;
  for (const WantedChunk& chunk : pull.chunks())
    WL_RETURN_IF_ERROR(ServeChunk(pull, chunk, buffers, stream));
  return absl::OkStatus();
}

}  // namespace weightlift
