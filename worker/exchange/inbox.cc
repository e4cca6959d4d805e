#include "worker/exchange/inbox.h"

#include <algorithm>
#include <new>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "base/parallel.h"
#include "base/status.h"
#include "base/totals.h"
#include "loader/pipeline/pipeline.h"
#include "loader/plan/chunks.h"
#include "worker/exchange/payload.h"

namespace weightlift {
namespace {

constexpr size_t kThreadsPerLink = 8;

constexpr Activity kAwaitBlockActivity{"wait for blocks", Cost::kNothing};
// Costs nothing here: the time counts for the stages of the blocks that hold the slots.
constexpr Activity kAwaitGatherSlotActivity{"wait for staging", Cost::kNothing};
constexpr Activity kGatherActivity{"gather", Cost::kCpu};
constexpr Activity kVerifyActivity{"verify", Cost::kCpu};

size_t ThreadsFor(const Weights& weights) {
  const size_t cores = UsableCores();
  if (weights.plan().kind() == DeviceKind::kCpu) return std::min(cores, kThreadsPerLink);
  // Each thread may take scratch memory, of which the plan has counted a share for every lane.
  const size_t lanes = std::max(weights.plan().staging().lanes, 1U);
  return std::min({cores, lanes, kThreadsPerLink * weights.devices().size()});
}

}  // namespace

Inbox::Inbox(Options options) : options_(std::move(options)) {
  for (uint32_t source_id = 0; source_id < options_.plan.source_map().size(); ++source_id) {
    wants_.emplace_back(options_.plan, source_id, options_.plan.DevicesOf(options_.host));
  }
}

void Inbox::Add(std::unique_ptr<Arrival> arrival) { Add(Item{.arrival = std::move(arrival)}); }

void Inbox::Add(const ReadBlock& block) {
  Add(Item{.own = {.read_task = block.read_task, .slot = block.slot, .receipt = block.receipt}});
}

void Inbox::Survey(uint64_t survey) {
  {
    const std::scoped_lock lock(mutex_);
    if (survey <= asked_) return;
    asked_ = survey;
  }
  Add(Item{.survey = survey});  // Behind what has already come.
}

void Inbox::CountHeld(int change) {
  const Instant now = std::chrono::steady_clock::now();
  const double elapsed =
      std::chrono::duration<double>(now - std::exchange(held_since_, now)).count();
  hold_seconds_ += elapsed * static_cast<double>(held_);
  if (held_ >= options_.plan.staging().inbound_slots) full_seconds_ += elapsed;
  held_ += change;
  if (change > 0) ++arrivals_;
}

void Inbox::Add(Item item) {
  item.added = std::chrono::steady_clock::now();
  item.backlog = options_.progress.recorder->Backlog(ThreadRole::kPutting);
  const std::scoped_lock lock(mutex_);
  if (closed_) return;
  if (item.arrival != nullptr) CountHeld(1);
  items_.push_back(std::move(item));
  added_.notify_one();
}

absl::Status Inbox::Fill(const Weights& weights, std::shared_ptr<SlotPool> gather_slots,
                         const std::stop_token& stop) {
  gather_slots_ = std::move(gather_slots);
  uint64_t total = 0;
  for (const DeviceNeeds& needs : weights.plan().devices()) total += needs.weight_bytes;
  const auto threads = static_cast<int>(ThreadsFor(weights));
  for (int i = 0; i < threads; ++i) {
    threads_.emplace_back(
        [this, &weights, i](const std::stop_token& end) { Run(end, weights, i); });
  }
  std::unique_lock lock(mutex_);
  ended_.wait(lock, stop, [&] { return put_bytes_ >= total || !error_.ok(); });
  WL_RETURN_IF_ERROR(error_);
  if (put_bytes_ < total) return absl::CancelledError("the load was cancelled");
  CHECK_EQ(put_bytes_, total);
  return absl::OkStatus();
}

void Inbox::Fail(const absl::Status& status) {
  const std::scoped_lock lock(mutex_);
  error_.Update(status);
  ended_.notify_all();
}

void Inbox::Close() {
  std::deque<Item> dropped;
  {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
    dropped.swap(items_);
  }
  threads_.clear();
}

void Inbox::Run(const std::stop_token& stop, const Weights& weights, int thread) {
  const uint64_t block_bytes = options_.plan.staging().block_bytes;
  Putter putter{
      .track = {options_.progress.recorder, ThreadRole::kPutting, absl::StrCat("putter ", thread)},
      .stop = stop};
  putter.queues.resize(options_.plan.DevicesOf(options_.host).size());
  for (absl::Status status; status.ok();) {
    std::unique_lock lock(mutex_);
    if (items_.empty()) {
      const ScopedSpan scoped_span(putter.track, kAwaitBlockActivity);
      if (!added_.wait(lock, stop, [&] { return !items_.empty(); })) return;
    }
    Item item = std::move(items_.front());
    items_.pop_front();
    lock.unlock();
    item.backlog = nullptr;
    try {
      if (item.arrival != nullptr) {
        status = Receive(item, weights, putter);
        const std::scoped_lock counting(mutex_);
        CountHeld(-1);
      } else if (item.own.slot != nullptr) {
        const ReadTask& read_task = item.own.read_task;
        const std::span<const std::byte> block(item.own.slot.get(), block_bytes);
        status =
            Accept(read_task.source_id, read_task.block,
                   wants_[read_task.source_id].In(read_task.block), {&block, 1}, weights, putter);
      } else {
        Answer(item.survey);
      }
    } catch (const std::bad_alloc&) {
      status = absl::ResourceExhaustedError("the worker is out of memory");
    }
    if (!status.ok()) putter.queues.clear();  // Waits for the copies from this item.
    putter.gathered = nullptr;
    if (!status.ok()) Fail(status);
  }
}

absl::Status Inbox::Receive(const Item& item, const Weights& weights, Putter& putter) {
  const Arrival& arrival = *item.arrival;
  uint64_t bytes = 0;
  for (const std::span<const std::byte> fragment : arrival.payload()) bytes += fragment.size();
  options_.progress.recorder->Note("inbox", "receive", item.added, bytes);
  Fragments payload = arrival.payload();
  std::span<const std::byte> gathered;
  if (gather_slots_ != nullptr && bytes > 0 && bytes <= options_.plan.staging().block_bytes) {
    gathered = Gather(payload, bytes, putter);
    if (gathered.empty()) return absl::OkStatus();
    payload = {&gathered, 1};
  }
  const auto is_intact = [&] { return IsIntact(arrival.label(), payload); };
  const auto [load, block, source_id, host] = DecodeChunkHeader(arrival.label());
  std::vector<BlockCopy> block_copies;
  if (load == options_.load && host == options_.host && source_id < wants_.size() &&
      block < options_.plan.blocks() && putter.track.Do(kVerifyActivity, bytes, is_intact)) {
    block_copies = wants_[source_id].In(block);
  }
  std::vector<const BlockCopy*> all;
  all.reserve(block_copies.size());
  for (const BlockCopy& block_copy : block_copies) all.push_back(&block_copy);
  const std::optional<Chunk> chunk =
      all.empty() ? std::nullopt : std::optional(Chunk(std::move(all)));
  const bool sound = chunk.has_value() && chunk->bytes() == bytes;
  {
    const std::scoped_lock lock(mutex_);
    received_bytes_ += bytes;
    corrupt_messages_ += sound ? 0 : 1;
  }
  Totals().received_bytes += bytes;
  Totals().corrupt_messages += sound ? 0 : 1;
  if (!sound) return absl::OkStatus();  // The block shows as lacking in the next survey.
  return Accept(source_id, block, chunk->Unpacking(), payload, weights, putter);
}

std::span<const std::byte> Inbox::Gather(Fragments payload, uint64_t bytes, Putter& putter) {
  putter.gathered = gather_slots_->Take(putter.track, kAwaitGatherSlotActivity, putter.stop);
  if (putter.gathered == nullptr) return {};
  const ScopedSpan scoped_span(putter.track, kGatherActivity, bytes);
  std::byte* next = putter.gathered.get();
  for (const std::span<const std::byte> fragment : payload) {
    next = std::ranges::copy(fragment, next).out;
  }
  return {putter.gathered.get(), bytes};
}

absl::Status Inbox::Accept(uint32_t source_id, uint64_t block,
                           std::span<const BlockCopy> block_copies, Fragments payload,
                           const Weights& weights, Putter& putter) {
  if (Mark(source_id, block)) return absl::OkStatus();
  const Payload source(payload);
  uint64_t bytes = 0;
  for (const BlockCopy& block_copy : block_copies) {
    bytes += block_copy.copy.ResultBytes() * block_copy.want->devices.size();
  }
  {
    const ScopedSpan scoped_span(putter.track, CopyActivity(weights.plan().kind()), bytes);
    for (const auto& [want, target, copy] : block_copies) {
      for (const uint32_t global_device : want->devices) {
        const uint32_t device = global_device - weights.plan().first_device();
        std::unique_ptr<CopyQueue>& queue = putter.queues[device];
        if (queue == nullptr) {
          WL_ASSIGN_OR_RETURN(queue, weights.devices()[device]->NewQueue());
        }
        WL_RETURN_IF_ERROR(
            source.Put(copy, target, weights.ShardAddress(target, device, want->view), *queue));
      }
    }
  }
  WL_RETURN_IF_ERROR(Drain(putter));
  options_.progress.bytes += bytes;
  ++options_.progress.steps;
  const std::scoped_lock lock(mutex_);
  put_bytes_ += bytes;
  ended_.notify_all();
  return absl::OkStatus();
}

absl::Status Inbox::Drain(Putter& putter) {
  const ScopedSpan scoped_span(putter.track, kAwaitCopyActivity);
  for (const std::unique_ptr<CopyQueue>& queue : putter.queues) {
    if (queue == nullptr) continue;
    WL_ASSIGN_OR_RETURN(const CopyQueue::Ticket ticket, queue->Mark());
    WL_RETURN_IF_ERROR(queue->Wait(ticket));
    WL_ASSIGN_OR_RETURN(const std::optional<uint32_t> target, queue->Overflowed());
    if (!target.has_value()) continue;
    WL_RETURN_IF_ERROR(options_.overflows.Add(options_.plan.plan(), *target));
  }
  return absl::OkStatus();
}

bool Inbox::Mark(uint32_t source_id, uint64_t block) {
  const uint64_t bit = uint64_t{1} << block % 64;
  const std::scoped_lock lock(mutex_);
  uint64_t& word = accepted_[{source_id, block / 64}];
  return (std::exchange(word, word | bit) & bit) != 0;
}

bool Inbox::Has(uint32_t source_id, uint64_t block) const {
  const std::scoped_lock lock(mutex_);
  const auto word = accepted_.find({source_id, block / 64});
  return word != accepted_.end() && (word->second >> block % 64 & 1) != 0;
}

void Inbox::Answer(uint64_t survey) {
  const ExchangePlan& plan = options_.plan;
  std::vector<internal::Blocks> lacking;
  for (uint32_t source_id = 0; source_id < wants_.size(); ++source_id) {
    internal::Blocks blocks;
    blocks.set_source_id(source_id);
    uint64_t may_join_until = 0;  // A run goes on across unwanted blocks, within its file.
    for (uint64_t block = plan.NextWithSource(0); block < plan.blocks();
         block = plan.NextWithSource(block + 1)) {
      if (Has(source_id, block)) {
        may_join_until = 0;
      } else if (!wants_[source_id].In(block).empty()) {
        block < may_join_until ? blocks.mutable_runs()->RemoveLast() : blocks.add_runs(block);
        blocks.add_runs(block + 1);
        may_join_until = plan.BlocksOf(plan.FileOf(block)).end;
      }
    }
    if (!blocks.runs().empty()) lacking.push_back(std::move(blocks));
  }
  const std::scoped_lock lock(mutex_);
  if (survey < answered_) return;
  answered_ = survey;
  lacking_ = std::move(lacking);
  options_.changed();
}

void Inbox::Report(internal::ExchangeState& state) const {
  const std::scoped_lock lock(mutex_);
  state.set_survey(answered_);
  state.mutable_lacking()->Assign(lacking_.begin(), lacking_.end());
  state.mutable_counts()->set_received_bytes(received_bytes_);
  state.mutable_counts()->set_corrupt_messages(corrupt_messages_);
  if (arrivals_ == 0) return;
  state.mutable_stage_times()->set_mean_hold_seconds(hold_seconds_ /
                                                     static_cast<double>(arrivals_));
  state.mutable_stage_times()->set_full_seconds(full_seconds_);
}

}  // namespace weightlift
