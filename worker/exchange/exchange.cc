#include "worker/exchange/exchange.h"

#include <algorithm>
#include <system_error>
#include <utility>

#include "base/no_thread.h"
#include "base/parallel.h"
#include "base/status.h"
#include "loader/device/numa.h"
#include "loader/pipeline/staging_ring.h"
#include "worker/exchange/chunk_sender.h"
#include "worker/exchange/inbox.h"
#include "worker/exchange/outbox.h"
#include "worker/exchange/readers.h"
#include "worker/exchange/relay_queue.h"

namespace weightlift {
namespace {

// A host has about this many connections to its peers, or one to each if they are more.
constexpr uint32_t kConnections = 8;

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
  if (options_.devices.front()->info().kind == DeviceKind::kCuda) {
    StagingRing::FreeIdle();  // So that the process stays within its staging budget.
  }
  const ExchangePlan& plan = options_.plan;
  const auto hosts = static_cast<uint32_t>(plan.plan().hosts().size());
  const auto& [machines, addresses] =
      std::tie(options_.topology.machines(), options_.topology.addresses());
  if (std::cmp_not_equal(machines.size(), hosts)) {
    return absl::InvalidArgumentError("the coordinator's topology is for another plan");
  }
  router_.emplace(std::vector(machines.begin(), machines.end()), options_.host);
  const auto [block_bytes, read_slots, pack_slots, inbound_slots] =
      StagingOf(plan, options_.host.has_value());
  if (options_.host.has_value()) {
    inbox_ = std::make_unique<Inbox>(Inbox::Options{
        plan, options_.load, *options_.host, options_.progress, fallbacks_, overflows_,
        options_.changed, [this](const ChunkHeader& header, const Weights& weights) {
          relay_queue_->Add(header, weights);
        }});
  }
  const uint32_t peers = std::max(hosts - 1, 1U);
  const auto on_arrival = [this](std::unique_ptr<Arrival> one) { inbox_->Add(std::move(one)); };
  WL_ASSIGN_OR_RETURN(
      port_, options_.transport.Open(
                 {.load = options_.load,
                  .peers = {addresses.begin(), addresses.end()},
                  .message_bytes = block_bytes,
                  .outbound_bytes = block_bytes * (read_slots + pack_slots),
                  .inbound_messages = inbound_slots,
                  .on_arrival = on_arrival,
                  .connections = std::clamp<uint32_t>(kConnections / peers, 1, UsableCores())},
                 fallbacks_));
  const auto pool = [&](uint32_t first, uint32_t slots) {
    return std::make_shared<SlotPool>(
        *port_, port_->outbound_memory().subspan(first * block_bytes, slots * block_bytes),
        block_bytes);
  };
  if (inbox_ == nullptr) PinMemory();  // A source peer's GPUs write to it from the first block on.

  // All senders' credit windows to a host together fill its inbound slots. A host that pauses holds
  // half of our pack slots, or one.
  const std::shared_ptr<Recorder>& recorder = options_.progress.recorder;
  outbox_ = std::make_unique<Outbox>(
      *port_,
      Outbox::Options{
          .hosts = hosts,
          .first_host = options_.host.value_or(0) + 1,
          .least_window_bytes = 2 * block_bytes,
          .window_bytes = std::max(plan.staging().inbound_slots / peers, 2U) * block_bytes,
          .window_messages = pack_slots / 2,
          .max_links = options_.max_links,
          .on_give_up = std::bind_front(&RelayRouter::Avoid, &*router_),
          .recorder = recorder},
      fallbacks_);
  sender_ = std::make_unique<ChunkSender>(
      ChunkSender::Options{plan, options_.load, options_.host, *router_, *outbox_, overflows_,
                           pool(read_slots, pack_slots), recorder});
  relay_queue_ =
      std::make_unique<RelayQueue>(*sender_, recorder, std::bind_front(&Exchange::Fail, this));
  readers_ = std::make_unique<Readers>(
      Readers::Options{.plan = plan,
                       .inbox = inbox_.get(),
                       .source = options_.source,
                       .slots = pool(0, read_slots),
                       .on_one_machine = std::ranges::max(machines) == 0 && inbox_ != nullptr,
                       .recorder = recorder,
                       .pass_on = std::bind_front(&Exchange::PassOn, this),
                       .fail = std::bind_front(&Exchange::Fail, this),
                       .changed = options_.changed});
  return absl::OkStatus();
}

// Once the readers and relays have stopped no slot is written again, as a port that closes demands.
Exchange::~Exchange() {
  readers_.reset();
  if (inbox_ != nullptr) inbox_->Close();
  relay_queue_.reset();
  outbox_.reset();
  outbound_pin_.reset();
  inbound_pin_.reset();
  port_.reset();
}

void Exchange::Follow(const internal::Peers& peers) {
  const std::scoped_lock lock(mutex_);
  if (peers.version() <= peers_version_) return;
  peers_version_ = peers.version();
  router_->Follow(peers);
  relay_queue_->SetRefusing(std::ranges::count(peers.slow_relays(), options_.host) > 0);
  outbox_->SetAddresses({peers.addresses().begin(), peers.addresses().end()});
  readers_->Begin();
  relay_queue_->Begin();
}

void Exchange::Follow(const internal::Orders& orders) {
  if (orders.copies() > 0) router_->SetOrigin({orders.sender(), orders.machine(), orders.copies()});
  readers_->Follow(orders);
  if (inbox_ != nullptr) inbox_->Survey(orders.survey());
  const std::scoped_lock lock(mutex_);
  if (orders.withdrawn_before() <= withdrawn_before_) return;
  withdrawn_before_ = orders.withdrawn_before();
  relay_queue_->Clear();
  outbox_->Withdraw(withdrawn_before_);
}

void Exchange::PinMemory() {
  if (options_.devices.front()->info().kind == DeviceKind::kCpu) return;
  port_->MakeResident(port_->outbound_memory());
  const auto pin = [&](std::span<std::byte> memory) -> std::unique_ptr<Pin> {
    if (memory.empty()) return nullptr;
    return options_.progress.recorder->SetUp("pin", memory.size(), [&] {
      return options_.devices.front()->PinSource(memory, fallbacks_);
    });
  };
  outbound_pin_ = pin(port_->outbound_memory());
  inbound_pin_ = pin(port_->inbound_memory());
}

absl::Status Exchange::Fill(const Weights& weights, const std::stop_token& stop) {
  const ScopedAffinity affinity(cores_);
  PinMemory();  // Only now, so that reading has started.
  try {
    return inbox_->Fill(weights, /*pinned=*/inbound_pin_ != nullptr, stop);
  } catch (const std::system_error& error) {
    return NoThread(error);
  }
}

void Exchange::PassOn(const ReadBlock& block, Track& track, const std::stop_token& stop) {
  ++options_.progress.steps;
  const std::optional<uint32_t> host = options_.host;
  if (host.has_value() && host == block.read_task.only_for.value_or(*host) &&
      std::ranges::any_of(block.block_copies, [&](const BlockCopy& block_copy) {
        return std::ranges::binary_search(block_copy.want->hosts, *host);
      })) {
    inbox_->Add(block);
  }
  if (const absl::Status status = sender_->Send(block, track, stop); !status.ok()) Fail(status);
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
  relay_queue_->Report(state);
  outbox_->Report(state);
  v1::HostReport& counts = *state.mutable_counts();
  options_.source->Count(state);
  overflows_.Report(options_.plan.plan(), counts);
  for (std::string& note : fallbacks_.notes()) counts.add_fallbacks(std::move(note));
  const std::scoped_lock lock(mutex_);
  state.set_peers_version(peers_version_);
  return state;
}

}  // namespace weightlift
