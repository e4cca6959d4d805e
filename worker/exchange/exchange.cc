#include "worker/exchange/exchange.h"

#include <algorithm>
#include <cstring>
#include <system_error>
#include <utility>

#include "base/no_thread.h"
#include "base/status.h"
#include "loader/device/numa.h"
#include "loader/pipeline/planes.h"
#include "loader/pipeline/staging_ring.h"
#include "loader/plan/chunks.h"
#include "worker/exchange/chunk_header.h"
#include "worker/exchange/inbox.h"
#include "worker/exchange/outbox.h"
#include "worker/exchange/readers.h"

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

// A source peer's memory was not reserved for the load, and its source has no latency to cover.
ExchangeStaging StagingOf(const ExchangePlan& plan, bool receives) {
  const ExchangeStaging& full = plan.staging();
  if (receives) return full;
  return {.block_bytes = full.block_bytes,
          .read_slots = std::min(full.read_slots, 16U),
          .pack_slots = std::min(full.pack_slots, 8U)};
}

}  // namespace

Exchange::Exchange(Options options)
    : options_(std::move(options)), cores_(CoresNear(options_.devices)) {}

absl::StatusOr<std::unique_ptr<Exchange>> Exchange::Open(Options options) {
  std::unique_ptr<Exchange> exchange(new Exchange(std::move(options)));
  try {
    WL_RETURN_IF_ERROR(exchange->Start());
  } catch (const std::system_error& error) {
    return NoThread(error);
  }
  return exchange;
}

uint64_t Exchange::StagingBytes(const ExchangePlan& plan, bool receives) {
  return StagingOf(plan, receives).bytes();
}

absl::Status Exchange::Start() {
  const ScopedAffinity affinity(cores_);
  const bool gpus = options_.devices.front()->info().kind == DeviceKind::kCuda;
  if (gpus) StagingRing::FreeIdle();  // So that the process stays within its staging budget.
  const ExchangePlan& plan = options_.plan;
  const auto [block_bytes, read_slots, pack_slots, inbound_slots] =
      StagingOf(plan, options_.host.has_value());
  if (options_.host.has_value()) {
    inbox_ = std::make_unique<Inbox>(Inbox::Options{
        plan, options_.load, *options_.host, options_.progress, overflows_, options_.changed});
  }
  const auto on_arrival = [this](std::unique_ptr<Arrival> one) { inbox_->Add(std::move(one)); };
  WL_ASSIGN_OR_RETURN(
      port_, options_.transport.Open({.load = options_.load,
                                      .peers = options_.addresses,
                                      .message_bytes = block_bytes,
                                      .outbound_bytes = block_bytes * (read_slots + pack_slots),
                                      .inbound_messages = inbound_slots,
                                      .on_arrival = on_arrival},
                                     fallbacks_));
  const auto pool = [&](uint32_t first, uint32_t slots) {
    return std::make_shared<SlotPool>(
        port_->memory().subspan(first * block_bytes, slots * block_bytes), block_bytes,
        port_->RetainMemory());
  };
  pack_slots_ = pool(read_slots, pack_slots);
  // A transport with no room of its own for arrivals leaves them in memory that is not pinned.
  uint32_t gather_slots = 0;
  if (gpus && inbox_ != nullptr &&
      port_->memory().size() == block_bytes * (read_slots + pack_slots)) {
    gather_slots = options_.devices.size() > 1 ? inbound_slots : (inbound_slots + 1) / 2;
    gather_slots_ = pool(read_slots - gather_slots, gather_slots);
  }
  if (inbox_ == nullptr) PinMemory();  // A source peer's GPUs write to it from the first block on.

  // All senders' credit windows to a host together fill its inbound slots. A host that pauses holds
  // half of our pack slots, or one.
  const auto hosts = static_cast<uint32_t>(plan.plan().hosts().size());
  const uint32_t window_blocks = plan.staging().inbound_slots / std::max(hosts - 1, 1U);
  outbox_ = std::make_unique<Outbox>(
      *port_,
      Outbox::Options{.hosts = hosts,
                      .first_host = options_.host.value_or(0) + 1,
                      .window_bytes = std::max(window_blocks, 2U) * block_bytes,
                      .window_messages = pack_slots / 2,
                      .recorder = options_.progress.recorder},
      fallbacks_);
  readers_ = std::make_unique<Readers>(
      Readers::Options{.plan = plan,
                       .source = options_.source,
                       .slots = pool(0, read_slots - gather_slots),
                       .recorder = options_.progress.recorder,
                       .pass_on = std::bind_front(&Exchange::PassOn, this),
                       .fail = std::bind_front(&Exchange::Fail, this),
                       .changed = options_.changed});
  return absl::OkStatus();
}

// Once the readers have stopped no slot is written again, as a port that closes demands.
Exchange::~Exchange() {
  readers_.reset();
  outbox_.reset();
  if (inbox_ != nullptr) inbox_->Close();
  pin_.reset();
  port_.reset();
}

void Exchange::Follow(const internal::Peers& peers) {
  const std::scoped_lock lock(mutex_);
  if (peers.version() <= peers_version_) return;
  peers_version_ = peers.version();
  outbox_->SetAddresses({peers.addresses().begin(), peers.addresses().end()});
  readers_->Begin();
}

void Exchange::Follow(const internal::Orders& orders) {
  readers_->Follow(orders);
  if (inbox_ != nullptr) inbox_->Survey(orders.survey());
}

void Exchange::PinMemory() {
  pin_ = options_.progress.recorder->SetUp("pin", port_->memory().size(), [&] {
    return options_.devices.front()->PinSource(port_->memory(), fallbacks_);
  });
}

absl::Status Exchange::Fill(const Weights& weights, const std::stop_token& stop) {
  const ScopedAffinity affinity(cores_);
  PinMemory();  // Only now, so that reading has started.
  try {
    return inbox_->Fill(weights, pin_ != nullptr ? gather_slots_ : nullptr, stop);
  } catch (const std::system_error& error) {
    return NoThread(error);
  }
}

void Exchange::PassOn(const ReadBlock& block, Track& track, const std::stop_token& stop) {
  ++options_.progress.steps;
  const ReadTask& read_task = block.read_task;
  SlotPool::Slot packed;  // Takes one chunk after another.
  uint64_t packed_bytes = 0;
  // The block counts as being sent for as long as any message of it is on its way.
  std::weak_ptr<void> receipt;
  for (auto& [chunk, hosts] : SplitIntoChunks(block.block_copies)) {
    if (read_task.only_for.has_value()) {
      std::erase_if(hosts, [&](uint32_t host) { return host != *read_task.only_for; });
    }
    if (options_.host.has_value() && std::erase(hosts, *options_.host) > 0) inbox_->Add(block);
    if (hosts.empty()) continue;

    OutgoingMessage message{.payload = {block.slot.get() + chunk.hull().begin, chunk.bytes()},
                            .memory = block.slot,
                            .repair = read_task.only_for.has_value() ? read_task.task : 0};
    if (!chunk.is_contiguous()) {
      if (packed_bytes + chunk.bytes() > options_.plan.staging().block_bytes) packed = nullptr;
      if (packed == nullptr) {
        packed = pack_slots_->Take(track, kAwaitCreditActivity, stop);
        packed_bytes = 0;
      }
      if (packed == nullptr) return;
      std::byte* into = packed.get() + std::exchange(packed_bytes, packed_bytes + chunk.bytes());
      const ScopedSpan scoped_span(track, kPackActivity, chunk.bytes());
      // The receiver could not tell these infinities from stored ones, so they are never sent.
      const absl::Status status =
          Pack(options_.plan.plan(), chunk, block.slot.get(), into, overflows_);
      if (!status.ok()) return Fail(status);
      message.payload = {into, chunk.bytes()};
      message.memory = packed;
    }
    const absl::crc32c_t crc =
        track.Do(kChecksumActivity, chunk.bytes(), [&] { return CrcOf({&message.payload, 1}); });
    message.receipt = receipt.lock();
    if (message.receipt == nullptr) {
      receipt = message.receipt =
          std::make_shared<std::pair<std::shared_ptr<void>, std::shared_ptr<void>>>(
              block.receipt, options_.progress.recorder->Backlog(ThreadRole::kSending));
    }
    for (const uint32_t host : hosts) {
      message.label =
          EncodeChunkHeader({options_.load, read_task.block, read_task.source_id, host}, crc);
      outbox_->Post(host, message);
    }
  }
}

void Exchange::Fail(const absl::Status& status) {
  {
    const std::scoped_lock lock(mutex_);
    error_.Update(status);
  }
  if (inbox_ != nullptr) inbox_->Fail(status);
  options_.changed();
}

void Exchange::EndSpans() { outbox_->EndSpans(); }

absl::Status Exchange::error() const {
  const std::scoped_lock lock(mutex_);
  return error_;
}

// The tasks come first, so that the counts cover all that they say is done.
internal::ExchangeState Exchange::State() const {
  internal::ExchangeState state;
  readers_->Report(state);
  if (inbox_ != nullptr) inbox_->Report(state);
  options_.progress.recorder->Report(*state.mutable_stage_times());
  outbox_->Report(*state.mutable_stage_times());
  v1::HostReport& counts = *state.mutable_counts();
  options_.source->Count(counts);
  overflows_.Report(options_.plan.plan(), counts);
  counts.set_sent_bytes(outbox_->sent_bytes());
  for (std::string& note : fallbacks_.notes()) counts.add_fallbacks(std::move(note));
  const std::scoped_lock lock(mutex_);
  state.set_peers_version(peers_version_);
  return state;
}

}  // namespace weightlift
