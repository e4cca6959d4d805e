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

// Lending is never worth running out of memory for.
absl::Status CheckRoom(uint64_t staging_bytes) {
  for (const MemoryPool& pool : HostMemoryPools()) {
    if (pool.free_bytes >= 2 * staging_bytes) continue;
    return absl::ResourceExhaustedError(
        absl::StrCat("there is too little room to lend in ", pool.description));
  }
  return absl::OkStatus();
}

}  // namespace

Loan::Loan(const Host& host, std::shared_ptr<Residence> residence,
           std::shared_ptr<const internal::Command> command, std::function<void()> changed)
    : host_(host),
      residence_(std::move(residence)),
      command_(std::move(command)),
      changed_(std::move(changed)) {
  if (const internal::LoadRecord& record = command_->lend().record();
      record.request().spec().trace()) {
    progress_.recorder->KeepSpans(MaxSpansFor(record.workers_size()));
  }
  try {
    thread_ = std::jthread([this](const std::stop_token& stop) { Run(stop); });
  } catch (const std::system_error& error) {
    error_ = NoThread(error);
  }
}

Loan::~Loan() = default;

void Loan::Handle(const internal::Command& command) {
  if (command.has_drop()) thread_.request_stop();
  const std::scoped_lock lock(mutex_);
  if (command.has_drop() && !thread_.joinable()) gone_ = true;
  if (exchange_ == nullptr) return;
  if (command.has_peers()) exchange_->Follow(command.peers());
  if (command.has_orders()) exchange_->Follow(command.orders());
}

std::optional<internal::Loan> Loan::State() const {
  const std::scoped_lock lock(mutex_);
  if (gone_) return std::nullopt;
  internal::Loan state;
  state.set_load(command_->load());
  if (exchange_ != nullptr) *state.mutable_exchange() = exchange_->State();
  const absl::Status error = exchange_ != nullptr ? exchange_->error() : error_;
  if (!error.ok()) *state.mutable_error() = ToError(error);
  return state;
}

void Loan::Run(const std::stop_token& stop) {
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

absl::Status Loan::Open() {
  const internal::Command::Lend& lend = command_->lend();
  const std::shared_ptr<const Holding> holding =
      residence_ == nullptr ? nullptr : residence_->holding();
  if (holding == nullptr || host_.transport == nullptr ||
      lend.record().fingerprint() != lend.lending().record().fingerprint()) {
    return absl::FailedPreconditionError("it does not have those weights to lend");
  }
  const std::shared_ptr<const Manifest> manifest(holding, &holding->plan().plan().manifest());
  WL_ASSIGN_OR_RETURN(Plan plan, PlanOfRecord(manifest, lend.record()));
  plan_ = std::make_unique<const Plan>(std::move(plan));
  WL_ASSIGN_OR_RETURN(const auto resident, ResidentOf(manifest, lend.lending()));
  ExchangePlan exchange_plan(*plan_, resident);
  WL_RETURN_IF_ERROR(CheckRoom(Exchange::StagingBytes(exchange_plan, /*receives=*/false)));
  WL_ASSIGN_OR_RETURN(
      std::unique_ptr<Exchange> exchange,
      Exchange::Open(
          {.load = command_->load(),
           .plan = std::move(exchange_plan),
           .addresses = {lend.addresses().begin(), lend.addresses().end()},
           .transport = *host_.transport,
           .source = NewResidentSource({.host = holding->index(),
                                        .weights = {holding, &holding->weights()},
                                        .borrow = std::bind_front(&Residence::Lend, residence_)}),
           .progress = progress_,
           .changed = changed_,
           .devices = host_.devices}));
  const std::scoped_lock lock(mutex_);
  exchange_ = std::move(exchange);
  return absl::OkStatus();
}

v1::Timeline Loan::Trace() const {
  const std::scoped_lock lock(mutex_);
  if (exchange_ != nullptr) exchange_->EndSpans();
  v1::Timeline timeline;
  progress_.recorder->Export(timeline);
  return timeline;
}

}  // namespace weightlift
