#include "worker/exchange/inbox.h"

#include <algorithm>
#include <bit>
#include <new>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "base/parallel.h"
#include "base/status.h"
#include "base/totals.h"
#include "loader/pipeline/scatter_list.h"
#include "loader/plan/chunks.h"

namespace weightlift {
namespace {

constexpr size_t kThreadsPerLink = 8;

constexpr Activity kAwaitBlockActivity{"wait for blocks", Cost::kNothing};
constexpr Activity kGatherActivity{"gather", Cost::kCpu};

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

std::vector<BlockCopy> Inbox::Lacking(uint32_t source_id, uint64_t block) const {
  return ledger_.Has(source_id, block) ? std::vector<BlockCopy>() : wants_[source_id].In(block);
}

absl::StatusOr<bool> Inbox::ReadInPlace(const ReadBlock& block, BlockFetcher& fetcher) {
  const Weights* const weights = weights_;
  if (weights == nullptr || weights->plan().kind() != DeviceKind::kCpu) return false;
  const auto place_of = [&](const BlockCopy& block_copy, uint32_t global_device) {
    const auto& [want, target, copy] = block_copy;
    const Address shard =
        weights->ShardAddress(target, global_device - weights->plan().first_device(), want->view);
    return std::span(std::bit_cast<std::byte*>(shard + copy.to), copy.run_bytes);
  };
  std::vector<BlockFetcher::Spot> spots;
  for (const BlockCopy& block_copy : block.block_copies) {
    const auto& [want, target, copy] = block_copy;
    if (want->hosts.size() > 1 || want->hosts.front() != options_.host || !IsPlain(copy) ||
        (!spots.empty() && spots.back().offset + spots.back().memory.size() > copy.from)) {
      return false;
    }
    spots.push_back({copy.from, place_of(block_copy, want->devices.front())});
  }
  BlockLedger::Claim claim(ledger_, block.read_task.source_id, block.read_task.block);
  if (claim.is_duplicate()) return true;
  for (const auto& [want, target, copy] : block.block_copies) {
    for (const uint32_t device : want->devices) {
      const Put put{device - weights->plan().first_device(), copy, target, want->view};
      WL_RETURN_IF_ERROR(weights->MakeResident(put, options_.fallbacks, options_.progress));
    }
  }
  WL_ASSIGN_OR_RETURN(const bool read, fetcher.ReadInPlace(spots));
  if (!read) return false;
  for (size_t i = 0; i < spots.size(); ++i) {
    for (const uint32_t device : block.block_copies[i].want->devices.subspan(1)) {
      std::ranges::copy(spots[i].memory, place_of(block.block_copies[i], device).begin());
    }
  }
  claim.Accept();
  CountPut(block.block_copies);
  return true;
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

absl::Status Inbox::Fill(const Weights& weights, bool pinned, const std::stop_token& stop) {
  pinned_ = pinned;
  for (const DeviceNeeds& needs : weights.plan().devices()) total_bytes_ += needs.weight_bytes;
  weights_ = &weights;
  const auto threads = static_cast<int>(ThreadsFor(weights));
  for (int i = 0; i < threads; ++i) {
    threads_.emplace_back([this, i](const std::stop_token& end) { Run(end, i); });
  }
  std::unique_lock lock(mutex_);
  ended_.wait(lock, stop, [&] { return put_bytes_ >= total_bytes_ || !error_.ok(); });
  WL_RETURN_IF_ERROR(error_);
  if (put_bytes_ < total_bytes_) return absl::CancelledError("the load was cancelled");
  CHECK_EQ(put_bytes_, total_bytes_);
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

void Inbox::Run(const std::stop_token& stop, int thread) {
  const uint64_t block_bytes = options_.plan.staging().block_bytes;
  Track track(options_.progress.recorder, ThreadRole::kPutting, absl::StrCat("putter ", thread));
  Putter putter(*weights_, options_.fallbacks, options_.progress, track);
  for (absl::Status status; status.ok();) {
    std::unique_lock lock(mutex_);
    if (items_.empty()) {
      const ScopedSpan scoped_span(track, kAwaitBlockActivity);
      if (!added_.wait(lock, stop, [&] { return !items_.empty(); })) return;
    }
    Item item = std::move(items_.front());
    items_.pop_front();
    lock.unlock();
    item.backlog = nullptr;
    try {
      if (item.arrival != nullptr) {
        status = Receive(item, putter, track);
        const std::scoped_lock counting(mutex_);
        CountHeld(-1);
      } else if (item.own.slot != nullptr) {
        const ReadTask& read_task = item.own.read_task;
        const std::span<const std::byte> block(item.own.slot.get(), block_bytes);
        status = Accept({.block = read_task.block, .source_id = read_task.source_id},
                        wants_[read_task.source_id].In(read_task.block), {&block, 1}, std::nullopt,
                        putter)
                     .status();
      } else {
        Answer(item.survey);
      }
    } catch (const std::bad_alloc&) {
      status = absl::ResourceExhaustedError("the worker is out of memory");
    }
    if (!status.ok()) Fail(status);
  }
}

absl::Status Inbox::Receive(const Item& item, Putter& putter, Track& track) {
  const Arrival& arrival = *item.arrival;
  Fragments payload = arrival.payload();
  const uint64_t bytes = BytesOf(payload);
  options_.progress.recorder->Note("inbox", "receive", item.added, bytes);
  {
    const std::scoped_lock lock(mutex_);
    received_bytes_ += bytes;
  }
  Totals().received_bytes += bytes;
  std::span<const std::byte> gathered;
  if (const std::span<std::byte> room = arrival.spare_room(); pinned_ && bytes <= room.size()) {
    const ScopedSpan scoped_span(track, kGatherActivity, bytes);
    std::byte* next = room.data();
    for (const std::span<const std::byte> fragment : payload)
      next = std::ranges::copy(fragment, next).out;
    gathered = room.first(bytes);
    payload = {&gathered, 1};
  }
  const ChunkHeader header = DecodeChunkHeader(arrival.label());
  std::vector<BlockCopy> block_copies;
  if (header.load == options_.load && header.host == options_.host &&
      header.source_id < wants_.size() && header.block < options_.plan.blocks()) {
    block_copies = wants_[header.source_id].In(header.block);
  }
  const std::optional<Label> label =
      arrival.is_shared() ? std::nullopt : std::optional(arrival.label());
  for (const auto& [chunk, hosts] : SplitIntoChunks(block_copies)) {
    if (chunk.bytes() != bytes) continue;
    WL_ASSIGN_OR_RETURN(const bool intact,
                        Accept(header, chunk.Unpacking(), payload, label, putter));
    if (intact) return absl::OkStatus();
  }
  // The block shows as lacking in the next survey.
  ++Totals().corrupt_messages;
  const std::scoped_lock lock(mutex_);
  ++corrupt_messages_;
  return absl::OkStatus();
}

absl::StatusOr<bool> Inbox::Accept(const ChunkHeader& header,
                                   std::span<const BlockCopy> block_copies, Fragments payload,
                                   const std::optional<Label>& label, Putter& putter) {
  BlockLedger::Claim claim(ledger_, header.source_id, header.block);
  if (claim.is_duplicate()) block_copies = {};
  WL_ASSIGN_OR_RETURN(const Putter::Result result, putter.Put(block_copies, payload, label));
  if (!result.intact) return false;
  for (const uint32_t target : result.overflowed) {
    WL_RETURN_IF_ERROR(options_.overflows.Add(options_.plan.plan(), target));
  }
  claim.Accept();
  // First, so that no state shows this host complete and leaves that out.
  if (header.branch.size > 0) options_.relay(header, *weights_);
  CountPut(block_copies);
  return true;
}

void Inbox::CountPut(std::span<const BlockCopy> block_copies) {
  uint64_t bytes = 0;
  for (const BlockCopy& block_copy : block_copies) {
    bytes += block_copy.copy.ResultBytes() * block_copy.want->devices.size();
  }
  if (bytes == 0) return;
  options_.progress.bytes += bytes;
  ++options_.progress.steps;
  const std::scoped_lock lock(mutex_);
  put_bytes_ += bytes;
  if (put_bytes_ >= total_bytes_) ended_.notify_all();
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
      if (ledger_.Has(source_id, block)) {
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
