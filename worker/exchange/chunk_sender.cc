#include "worker/exchange/chunk_sender.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/status.h"
#include "loader/pipeline/pipeline.h"
#include "loader/pipeline/planes.h"
#include "worker/exchange/checksum.h"

namespace weightlift {
namespace {

constexpr Activity kPackActivity{"pack", Cost::kCpu};
constexpr Activity kChecksumActivity{"checksum", Cost::kCpu};
constexpr Activity kAwaitCreditActivity{"wait for credit", Cost::kSending};

absl::Status Pack(const Plan& plan, const Chunk& chunk, const std::byte* block, std::byte* into,
                  Overflows& overflows) {
  for (const auto& [want, target, copy] : chunk.Packing()) {
    WL_RETURN_IF_ERROR(ForEachPlaneOf(copy, block + copy.from, copy.to, [&](const Plane& plane) {
      bool overflowed = false;
      for (uint64_t row = 0; row < plane.rows; ++row) {
        const std::byte* from = plane.from + row * plane.from_pitch;
        std::byte* to = into + plane.to + row * plane.to_pitch;
        if (plane.cast.none()) {
          std::memcpy(to, from, plane.row_bytes);
        } else if (CastBytes(plane.cast, from, plane.row_bytes, to)) {
          overflowed = true;
        }
      }
      return overflowed ? overflows.Add(plan, target) : absl::OkStatus();
    }));
  }
  return absl::OkStatus();
}

absl::Status StartReadingBack(const Chunk& chunk, const Weights& weights, Rebuilder& rebuilder,
                              std::byte* into) {
  const uint32_t first_device = weights.plan().first_device();
  for (const auto& [want, target, copy] : chunk.Unpacking()) {
    const uint32_t device = *std::ranges::lower_bound(want->devices, first_device) - first_device;
    const Address shard = weights.ShardAddress(target, device, want->view);
    WL_RETURN_IF_ERROR(
        ForEachPlaneOf(copy, into + copy.from, shard + copy.to, [&](const Plane& plane) {
          return rebuilder.Start(device, plane, into + (plane.from - into));
        }));
  }
  return absl::OkStatus();
}

}  // namespace

ChunkSender::ChunkSender(Options options) : options_(std::move(options)) {
  for (uint32_t source_id = 0; source_id < options_.plan.source_map().size(); ++source_id) {
    wants_.emplace_back(options_.plan, source_id, options_.plan.AllDevices());
  }
}

absl::Status ChunkSender::Send(const ReadBlock& block, Track& track,
                               const std::stop_token& stop) const {
  const ReadTask& read_task = block.read_task;
  SlotPool::Slot packed;  // Takes one chunk after another.
  uint64_t packed_bytes = 0;
  std::weak_ptr<void> receipt;
  for (const OutgoingChunk& outgoing : SplitIntoChunks(block.block_copies)) {
    const std::vector<Hop> hops = HopsOf(outgoing, read_task);
    if (hops.empty()) continue;
    const Chunk& chunk = outgoing.chunk;
    OutgoingMessage message{
        .memory = block.slot, .task = read_task.task, .repairs = read_task.only_for.has_value()};
    for (const Range& run : chunk.Runs(kMaxFragments)) {
      message.payload.emplace_back(block.slot.get() + run.begin, run.size());
    }
    if (message.payload.empty()) {
      if (packed_bytes + chunk.bytes() > options_.plan.staging().block_bytes) packed = nullptr;
      if (packed == nullptr) {
        packed = options_.pack_slots->Take(track, kAwaitCreditActivity, stop);
        packed_bytes = 0;
      }
      if (packed == nullptr) break;
      std::byte* into = packed.get() + std::exchange(packed_bytes, packed_bytes + chunk.bytes());
      const ScopedSpan scoped_span(track, kPackActivity, chunk.bytes());
      // The receiver could not tell these infinities from stored ones, so they are never sent.
      WL_RETURN_IF_ERROR(
          Pack(options_.plan.plan(), chunk, block.slot.get(), into, options_.overflows));
      message.payload.emplace_back(into, chunk.bytes());
      message.memory = packed;
    }
    message.receipt = receipt.lock();
    if (message.receipt == nullptr) receipt = message.receipt = WhileSending(block.receipt);
    Post(std::move(message), {options_.load, read_task.block, read_task.source_id}, hops, track);
  }
  return absl::OkStatus();
}

std::vector<Hop> ChunkSender::HopsOf(const OutgoingChunk& outgoing,
                                     const ReadTask& read_task) const {
  if (!read_task.only_for.has_value() && outgoing.chunk.IsReversible()) {
    return options_.router.FromOrigin(outgoing.hosts);
  }
  std::vector<Hop> hops;
  for (const uint32_t host : outgoing.hosts) {
    if (host != options_.host && host == read_task.only_for.value_or(host)) hops.push_back({host});
  }
  return hops;
}

absl::Status ChunkSender::Relay(const ChunkHeader& header, const Weights& weights,
                                Rebuilder& rebuilder, const std::shared_ptr<void>& receipt,
                                Track& track, const std::stop_token& stop) const {
  const std::vector<BlockCopy> block_copies = wants_[header.source_id].In(header.block);
  for (auto& [chunk, takers] : SplitIntoChunks(block_copies)) {
    if (!std::ranges::binary_search(takers, header.host) || !chunk.IsReversible()) continue;
    const std::vector<Hop> hops = options_.router.FromRelay(std::move(takers), header.branch);
    const SlotPool::Slot slot =
        hops.empty() ? nullptr : options_.pack_slots->Take(track, kAwaitCreditActivity, stop);
    if (slot == nullptr) break;
    {
      const ScopedSpan scoped_span(track, CopyActivity(weights.plan().kind()), chunk.bytes());
      absl::Status status = StartReadingBack(chunk, weights, rebuilder, slot.get());
      status.Update(rebuilder.Finish());
      WL_RETURN_IF_ERROR(status);
    }
    Post({.payload = {{slot.get(), chunk.bytes()}},
          .memory = slot,
          .receipt = WhileSending(receipt)},
         header, hops, track);
  }
  return absl::OkStatus();
}

void ChunkSender::Post(OutgoingMessage message, const ChunkHeader& header,
                       std::span<const Hop> hops, Track& track) const {
  if (std::ranges::any_of(
          hops, [&](const Hop& hop) { return options_.outbox.NeedsChecksum(hop.host); })) {
    const ScopedSpan scoped_span(track, kChecksumActivity, BytesOf(message.payload));
    message.checksum = ChecksumOf(message.payload);
  }
  message.header = header;
  for (const Hop& hop : hops) {
    message.header.host = hop.host;
    message.header.branch = hop.branch;
    options_.outbox.Post(hop.host, message);
  }
}

std::shared_ptr<void> ChunkSender::WhileSending(std::shared_ptr<void> receipt) const {
  return std::make_shared<std::pair<std::shared_ptr<void>, std::shared_ptr<void>>>(
      std::move(receipt), options_.recorder->Backlog(ThreadRole::kSending));
}

}  // namespace weightlift
