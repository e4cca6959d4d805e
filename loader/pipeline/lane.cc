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
constexpr Activity kHashActivity{"hash", Cost::kCpu};
constexpr Activity kAwaitHashActivity{"wait for hash", Cost::kNothing};
constexpr Activity kAwaitReadActivity{"wait for storage", Cost::kStorage};

}  // namespace

Lane::Lane(const PipelineArgs& args, Track& track, StagingRing& ring, Range own_slots,
           NextBlock next_block, std::stop_token ended)
    : args_(args),
      track_(track),
      ring_(ring),
      next_block_(std::move(next_block)),
      ended_(std::move(ended)),
      reader_(args.storage, static_cast<int>(own_slots.size()), !args.through_cache, args.fallbacks,
              args.stop),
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
    WL_RETURN_IF_ERROR(FreeSlots(/*wait=*/free_.empty() && reader_.in_flight() == 0));
    // A lane waits for a stream's consumer only when it has nothing that the consumer waits for.
    const bool idle = reader_.in_flight() == 0 && copying_.empty();
    std::optional<Block> block;
    if (!free_.empty() && reader_.in_flight() < depth_) block = next_block_(/*may_wait=*/idle);
    if (block.has_value()) {
      WL_RETURN_IF_ERROR(Start(*std::move(block)));
    } else if (idle) {
      return CollectOverflows().status();
    } else {
      WL_RETURN_IF_ERROR(reader_.in_flight() > 0 ? FinishRead() : FreeSlots(/*wait=*/true));
    }
  }
}

PassCounts Lane::TakeCounts() {
  counts_.reads = reader_.TakeCounts();
  return std::move(counts_);
}

absl::Status Lane::Start(Block block) {
  if (args_.weights.lacks_pages()) {
    WL_RETURN_IF_ERROR(track_.Do(kTakePagesActivity, 0, [&] {
      return args_.weights.MakeResident(block, args_.fallbacks, args_.progress, args_.stop);
    }));
  }
  const Route route = reader_.RouteFor(*args_.files[block.file], block.range);
  if (route != Route::kCached || args_.weights.plan().kind() != DeviceKind::kCpu ||
      std::ranges::all_of(block.puts, IsPlain, &Put::copy)) {
    return StartRead(std::move(block), route);
  }
  // This thread copies the bytes twice, and the second copy is cheap while they are in its cache.
  const ScopedSpan scoped_span(track_, kReadAndCopyActivity, block.range.size());
  std::vector<Block> slices = SlicesOf(block, kSliceBytes);
  for (Block& slice : slices) {
    WL_RETURN_IF_ERROR(FreeSlots(/*wait=*/free_.empty()));
    Block completes = &slice == &slices.back() ? std::exchange(block, {}) : Block();
    WL_RETURN_IF_ERROR(StartRead(std::move(slice), route, std::move(completes)));
  }
  return absl::OkStatus();
}

absl::Status Lane::StartRead(Block block, Route route, std::optional<Block> completes) {
  const int slot = free_.back();
  free_.pop_back();
  slots_[slot].completes = std::move(completes);
  const File& file = *args_.files[block.file];
  const ScatterList& scatter_list = slots_[slot].scatter_list =
      ScatterList(std::move(block), route, ring_.slot(slots_[slot].in_ring),
                  args_.weights.plan().kind(), regions_);

  counts_.in_place += scatter_list.in_place_bytes();
  const auto start = [&] {
    return reader_.Start(slot, file, route, scatter_list.window(), scatter_list.scatter());
  };
  if (route != Route::kCached) {
    slots_[slot].submitted = std::chrono::steady_clock::now();
    return track_.Do(kStartReadActivity, 0, start);
  }
  WL_RETURN_IF_ERROR(track_.Do(kReadActivity, scatter_list.window().size(), start));
  return StartCopies(slot);
}

absl::Status Lane::FinishRead() {
  WL_ASSIGN_OR_RETURN(const int slot,
                      track_.Do(kAwaitReadActivity, 0, [&] { return reader_.Wait(); }));
  track_.Note("read", slots_[slot].submitted, slots_[slot].scatter_list.window().size());
  const auto took = std::chrono::steady_clock::now() - slots_[slot].submitted;
  const bool quick = took < (args_.weights.plan().plan().remote() ? kSlowRemoteRead : kSlowRead);
  depth_ = std::clamp(quick ? 2 * depth_ : depth_ - 1, 1, static_cast<int>(slots_.size()));
  WL_RETURN_IF_ERROR(StartCopies(slot));
  const ScatterList& read = slots_[slot].scatter_list;
  OrderedPass* const pass = slots_[slot].pass = args_.PassOf(read.block());
  if (pass == nullptr) return absl::OkStatus();
  return track_.Do(kHashActivity, read.window().size(),
                   [&] { return pass->Offer(read.window(), read.scatter(), ended_); });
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
  StreamWindow* const window = args_.weights.window();
  // A stream must know of overflows before it hands a tensor over, and a device tells of them only
  // when all of its copies are done.
  const bool casts =
      window != nullptr && std::ranges::any_of(copying_, [&](int slot) {
        return std::ranges::any_of(slots_[slot].scatter_list.block().puts,
                                   [](const Put& put) { return !put.copy.cast.none(); });
      });
  size_t done = 0;
  for (; done < copying_.size(); ++done) {
    WL_ASSIGN_OR_RETURN(const bool copied,
                        IsCopied(slots_[copying_[done]], wait && (done == 0 || casts)));
    if (!copied) break;
  }
  if (casts && done < copying_.size()) return absl::OkStatus();
  if (window != nullptr) WL_RETURN_IF_ERROR(Deliver(done, casts, *window));
  for (; done > 0; --done, copying_.pop_front()) free_.push_back(copying_.front());
  return absl::OkStatus();
}

absl::StatusOr<bool> Lane::IsCopied(Slot& slot, bool wait) {
  if (slot.pass != nullptr) {
    std::optional<ScopedSpan> scoped_span;
    if (wait) scoped_span.emplace(track_, kAwaitHashActivity);
    WL_ASSIGN_OR_RETURN(const bool taken,
                        slot.pass->HasTaken(slot.scatter_list.window().end, wait, ended_));
    if (!taken) return false;
    slot.pass = nullptr;
  }
  for (size_t device = 0; device < copies_.size(); ++device) {
    std::optional<CopyQueue::Ticket>& ticket = slot.tickets[device];
    if (!ticket.has_value()) continue;
    if (wait) {
      const ScopedSpan scoped_span(track_, kAwaitCopyActivity);
      WL_RETURN_IF_ERROR(copies_[device]->Wait(*ticket));
    } else {
      WL_ASSIGN_OR_RETURN(const bool done, copies_[device]->IsDone(*ticket));
      if (!done) return false;
    }
    ticket.reset();
  }
  return true;
}

absl::StatusOr<bool> Lane::CollectOverflows() {
  bool any = false;
  for (const std::unique_ptr<CopyQueue>& queue : copies_) {
    if (queue == nullptr) continue;
    WL_ASSIGN_OR_RETURN(const std::optional<uint32_t> target, queue->Overflowed());
    if (target.has_value()) counts_.overflowed.insert(*target);
    any = any || target.has_value();
  }
  return any;
}

absl::Status Lane::Deliver(size_t count, bool casts, StreamWindow& window) {
  WL_ASSIGN_OR_RETURN(const bool overflowed, casts ? CollectOverflows() : false);
  // A device names just one tensor that overflowed, so each cast is then done again by itself.
  const auto recast = [&](uint32_t device, const Plane& plane) -> absl::Status {
    if (plane.cast.none()) return absl::OkStatus();
    CopyQueue& queue = *copies_[device];
    WL_RETURN_IF_ERROR(queue.Put(plane));
    WL_ASSIGN_OR_RETURN(const CopyQueue::Ticket ticket, queue.Mark());
    WL_RETURN_IF_ERROR(queue.Wait(ticket));
    WL_ASSIGN_OR_RETURN(const bool again, CollectOverflows());
    if (again) {
      window.NoteOverflow(plane.label, args_.weights.plan().plan().AcceptOverflow(plane.label));
    }
    return absl::OkStatus();
  };
  for (size_t i = 0; i < count; ++i) {
    const Slot& slot = slots_[copying_[i]];
    if (overflowed) WL_RETURN_IF_ERROR(slot.scatter_list.ForEachPlane(recast));
    const Block& block = slot.completes.has_value() ? *slot.completes : slot.scatter_list.block();
    if (block.puts.empty()) continue;
    WL_RETURN_IF_ERROR(args_.files[block.file]->CheckUnchanged());
    window.Complete(block);
  }
  return absl::OkStatus();
}

}  // namespace weightlift
