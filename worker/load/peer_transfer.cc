#include "worker/load/peer_transfer.h"

#include <malloc.h>

#include <new>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/no_thread.h"
#include "base/status.h"
#include "loader/device/host_memory.h"
#include "loader/plan/record.h"
#include "loader/plan/spec.h"
#include "worker/exchange/exchange.h"
#include "worker/exchange/resident_source.h"

namespace weightlift {
namespace {

// A peer transfer is never worth running out of memory for.
absl::Status CheckRoom(uint64_t staging_bytes) {
  for (const MemoryPool& pool : HostMemoryPools()) {
    if (pool.free_bytes >= 2 * staging_bytes) continue;
    return absl::ResourceExhaustedError(
        absl::StrCat("there is too little room for a peer transfer in ", pool.description));
  }
  return absl::OkStatus();
}

}  // namespace

PeerTransfer::PeerTransfer(const Host& host, std::shared_ptr<ResidentModel> resident_model,
                           std::shared_ptr<const internal::Command> command,
                           std::function<void()> changed)
    : host_(host),
      resident_model_(std::move(resident_model)),
      command_(std::move(command)),
      changed_(std::move(changed)) {
  if (const internal::LoadRecord& record = command_->send_resident().record();
      record.request().spec().trace()) {
    progress_.recorder->KeepSpans(MaxSpansFor(record.workers_size()));
  }
  try {
    thread_ = std::jthread([this](const std::stop_token& stop) { Run(stop); });
  } catch (const std::system_error& error) {
    error_ = NoThread(error);
  }
}

PeerTransfer::~PeerTransfer() = default;

void PeerTransfer::Handle(const internal::Command& command) {
  if (command.has_drop()) thread_.request_stop();
  const std::scoped_lock lock(mutex_);
  if (command.has_drop() && !thread_.joinable()) gone_ = true;
  if (exchange_ == nullptr) return;
  if (command.has_peers()) exchange_->Follow(command.peers());
  if (command.has_orders()) exchange_->Follow(command.orders());
}

std::optional<internal::PeerTransferState> PeerTransfer::State() const {
  const std::scoped_lock lock(mutex_);
  if (gone_) return std::nullopt;
  internal::PeerTransferState state;
  state.set_load(command_->load());
  if (exchange_ != nullptr) *state.mutable_exchange() = exchange_->State();
  const absl::Status error = exchange_ != nullptr ? exchange_->error() : error_;
  if (!error.ok()) *state.mutable_error() = ToError(error);
  return state;
}

void PeerTransfer::Run(const std::stop_token& stop) {
  absl::Status status;
  try {
    status = Open();
  } catch (const std::bad_alloc&) {
    status = absl::ResourceExhaustedError("the worker is out of memory");
  }
  std::unique_lock lock(mutex_);
  error_ = std::move(status);
  changed_();
  dropped_.wait(lock, stop, [] { return false; });
  std::unique_ptr<Exchange> exchange = std::move(exchange_);
  lock.unlock();
  exchange.reset();
  plan_.reset();
  malloc_trim(0);
  lock.lock();
  gone_ = true;
  changed_();
}

absl::Status PeerTransfer::Open() {
  const internal::Command::SendResident& send_resident = command_->send_resident();
  const std::shared_ptr<const HostShards> host_shards =
      resident_model_ == nullptr ? nullptr : resident_model_->host_shards();
  if (host_shards == nullptr || host_.transport == nullptr ||
      send_resident.record().fingerprint() !=
          send_resident.resident_source().record().fingerprint()) {
    return absl::FailedPreconditionError("it does not have those weights to send");
  }
  const std::shared_ptr<const Manifest> manifest(host_shards,
                                                 &host_shards->plan().plan().manifest());
  WL_ASSIGN_OR_RETURN(Plan plan, PlanOfRecord(manifest, send_resident.record()));
  plan_ = std::make_unique<const Plan>(std::move(plan));
  WL_ASSIGN_OR_RETURN(const auto resident, ResidentOf(manifest, send_resident.resident_source()));
  ExchangePlan exchange_plan(*plan_, resident);
  WL_RETURN_IF_ERROR(CheckRoom(Exchange::StagingBytes(exchange_plan, /*receives=*/false)));
  WL_ASSIGN_OR_RETURN(
      std::unique_ptr<Exchange> exchange,
      Exchange::Open({.load = command_->load(),
                      .plan = std::move(exchange_plan),
                      .topology = send_resident.topology(),
                      .transport = *host_.transport,
                      .source = NewResidentSource(
                          {.host = host_shards->index(),
                           .weights = {host_shards, &host_shards->weights()},
                           .read = std::bind_front(&ResidentModel::ReadForPeers, resident_model_)}),
                      .progress = progress_,
                      .changed = changed_,
                      .devices = host_.devices}));
  const std::scoped_lock lock(mutex_);
  exchange_ = std::move(exchange);
  return absl::OkStatus();
}

v1::Timeline PeerTransfer::Trace() const {
  const std::scoped_lock lock(mutex_);
  if (exchange_ != nullptr) exchange_->EndSpans();
  v1::Timeline timeline;
  progress_.recorder->Export(timeline);
  return timeline;
}

}  // namespace weightlift
