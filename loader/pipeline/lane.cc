#include "loader/pipeline/lane.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "loader/pipeline/slices.h"

namespace weightlift {
namespace {

constexpr std::chrono::seconds kSlowRead(2);
// An object store's connections are slow one by one, and its reads can be given up.
constexpr std::chrono::seconds kSlowRemoteRead(20);
// What a core's own cache holds, with room for the destination.
constexpr uint64_t kSliceBytes = 256 * kKiB;

constexpr Activity kReadAndCopyActivity{"read and copy", Cost::kStorage};
constexpr Activity kTakePagesActivity{"take pages", Cost::kCpu};
constexpr Activity kPinActivity{"pin", Cost::kCpu};
constexpr Activity kStartReadActivity{"start read", Cost::kStorage};
constexpr Activity kAwaitReadActivity{"wait for storage", Cost::kStorage};

}  // namespace

Lane::Lane(const PipelineArgs& args, Track& track, StagingRing& ring, Range own_slots,
           NextBlock next_block)
    : args_(args),
      track_(track),
      ring_(ring),
      next_block_(std::move(next_block)),
      copies_(args.weights.devices().size()) {
  for (uint32_t device = 0; device < copies_.size(); ++device) {
    regions_.push_back(args.weights.RegionAddress(device));
  }
  for (size_t slot = own_slots.begin; slot < own_slots.end; ++slot) {
    free_.push_back(static_cast<int>(slots_.size()));
    slots_.push_back({.in_ring = slot});
    slots_.back().tickets.resize(copies_.size());
  }
  if (args.weights.plan().plan().remote()) depth_ = static_cast<int>(slots_.size());
}

absl::Status Lane::Run() {
  while (true) {
    WL_RETURN_IF_ERROR(FreeSlots(/*wait=*/free_.empty() && reading_ == 0));
    if (free_.empty() || reading_ >= depth_) {
      WL_RETURN_IF_ERROR(FinishRead());
      continue;
    }
    std::optional<Block> block = next_block_();
    if (!block.has_value()) break;
    WL_RETURN_IF_ERROR(Start(*std::move(block)));
  }
  while (reading_ > 0) WL_RETURN_IF_ERROR(FinishRead());
  while (!copying_.empty()) WL_RETURN_IF_ERROR(FreeSlots(/*wait=*/true));
  for (const std::unique_ptr<CopyQueue>& queue : copies_) {
    if (queue == nullptr) continue;
    WL_ASSIGN_OR_RETURN(const std::optional<uint32_t> target, queue->Overflowed());
    if (target.has_value()) counts_.overflowed.insert(*target);
  }
  return absl::OkStatus();
}

absl::Status Lane::Start(Block block) {
  if (args_.weights.lacks_pages()) {
    WL_RETURN_IF_ERROR(track_.Do(kTakePagesActivity, 0, [&] {
      return args_.weights.MakeResident(block, args_.fallbacks, args_.progress, args_.stop);
    }));
  }
  const File& file = *args_.files[block.file];
  Route route = file.RouteFor(block.range.begin, block.range.size(), args_.fallbacks);
  if (route == Route::kDirect && args_.through_cache) route = Route::kBuffered;
  if (route != Route::kCached || args_.weights.plan().kind() != DeviceKind::kCpu ||
      std::ranges::all_of(block.puts, IsPlain, &Put::copy)) {
    return StartRead(std::move(block), route);
  }
  // This thread copies the bytes twice, and the second copy is cheap while they are in its cache.
  const ScopedSpan scoped_span(track_, kReadAndCopyActivity, block.range.size());
  for (Block& slice : SlicesOf(block, kSliceBytes)) {
    WL_RETURN_IF_ERROR(FreeSlots(/*wait=*/free_.empty()));
    WL_RETURN_IF_ERROR(StartRead(std::move(slice), route));
  }
  return absl::OkStatus();
}

absl::Status Lane::StartRead(Block block, Route route) {
  const int slot = free_.back();
  free_.pop_back();
  const File& file = *args_.files[block.file];
  const ScatterList& scatter_list = slots_[slot].scatter_list =
      ScatterList(std::move(block), route, ring_.slot(slots_[slot].in_ring),
                  args_.weights.plan().kind(), regions_);

  const Range window = scatter_list.window();
  counts_.Add(file, route, std::min(window.end, file.size()) - window.begin);
  counts_.in_place += scatter_list.in_place_bytes();
  if (route == Route::kCached) {
    WL_RETURN_IF_ERROR(track_.Do(kReadActivity, window.size(),
                                 [&] { return file.Read(window.begin, scatter_list.scatter()); }));
    return StartCopies(slot);
  }
  const ScopedSpan scoped_span(track_, kStartReadActivity);
  if (reads_ == nullptr) {
    reads_ = args_.storage.NewQueue(static_cast<int>(slots_.size()), args_.fallbacks);
    abort_.emplace(args_.stop, [queue = reads_.get()] { queue->Abort(); });
  }
  ++reading_;
  slots_[slot].submitted = std::chrono::steady_clock::now();
  return reads_->Submit(slot, file, route, window.begin, scatter_list.scatter());
}

absl::Status Lane::FinishRead() {
  WL_ASSIGN_OR_RETURN(const int slot,
                      track_.Do(kAwaitReadActivity, 0, [&] { return reads_->Wait(); }));
  track_.Note("read", slots_[slot].submitted, slots_[slot].scatter_list.window().size());
  --reading_;
  const auto took = std::chrono::steady_clock::now() - slots_[slot].submitted;
  const bool quick = took < (args_.weights.plan().plan().remote() ? kSlowRemoteRead : kSlowRead);
  depth_ = std::clamp(quick ? 2 * depth_ : depth_ - 1, 1, static_cast<int>(slots_.size()));
  return StartCopies(slot);
}

absl::Status Lane::StartCopies(int slot) {
  if (const size_t in_ring = slots_[slot].in_ring; ring_.NeedsPin(in_ring)) {
    const ScopedSpan scoped_span(track_, kPinActivity, args_.weights.plan().staging().block_bytes);
    ring_.PinSlot(in_ring, *args_.weights.devices().front(), args_.fallbacks);
  }
  const ScatterList& scatter_list = slots_[slot].scatter_list;
  const ScopedSpan scoped_span(track_, CopyActivity(args_.weights.plan().kind()),
                               scatter_list.block().range.size());
  std::vector<bool> used(copies_.size());
  WL_RETURN_IF_ERROR(
      scatter_list.ForEachPlane([&](uint32_t device, const Plane& plane) -> absl::Status {
        if (copies_[device] == nullptr) {
          WL_ASSIGN_OR_RETURN(copies_[device], args_.weights.devices()[device]->NewQueue());
        }
        used[device] = true;
        return copies_[device]->Put(plane);
      }));
  for (size_t device = 0; device < copies_.size(); ++device) {
    if (!used[device]) continue;
    WL_ASSIGN_OR_RETURN(slots_[slot].tickets[device], copies_[device]->Mark());
  }
  copying_.push_back(slot);
  args_.progress.bytes += scatter_list.block().range.size();
  ++args_.progress.steps;
  return absl::OkStatus();
}

absl::Status Lane::FreeSlots(bool wait) {
  for (; !copying_.empty(); wait = false) {
    for (size_t device = 0; device < copies_.size(); ++device) {
      std::optional<CopyQueue::Ticket>& ticket = slots_[copying_.front()].tickets[device];
      if (!ticket.has_value()) continue;
      if (wait) {
        const ScopedSpan scoped_span(track_, kAwaitCopyActivity);
        WL_RETURN_IF_ERROR(copies_[device]->Wait(*ticket));
      } else {
        WL_ASSIGN_OR_RETURN(const bool done, copies_[device]->IsDone(*ticket));
        if (!done) return absl::OkStatus();
      }
      ticket.reset();
    }
    free_.push_back(copying_.front());
    copying_.pop_front();
  }
  return absl::OkStatus();
}

}  // namespace weightlift
