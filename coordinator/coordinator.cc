#include "coordinator/coordinator.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "coordinator/load/model_view.h"
#include "coordinator/load/recovery.h"
#include "coordinator/load/requests.h"

namespace weightlift {
namespace {

using Phase = Load::Phase;

constexpr int kMaxRunningLoads = 256;
constexpr size_t kMaxRequestIds = 4096;
// Planning blocks the coordinator, so a dry run for imagined hosts is bounded in size.
constexpr uint64_t kMaxImaginedDevices = 1 << 15;
constexpr absl::Duration kRememberWorkers = absl::Hours(1);

absl::Status Stopping() { return absl::UnavailableError("the coordinator is shutting down"); }

uint64_t LoadAnswered(const internal::WorkerMessage& answer) {
  if (answer.has_scanned()) return answer.scanned().load();
  if (answer.has_prepared()) return answer.prepared().load();
  if (answer.has_traced()) return answer.traced().load();
  return answer.has_hashed() ? answer.hashed().load() : answer.staged().load();
}

}  // namespace

absl::StatusOr<Coordinator::Ticket> Coordinator::Submit(const v1::LoadRequest& request,
                                                        absl::Time now) {
  WL_RETURN_IF_ERROR(CheckName("name", request.name()));
  WL_RETURN_IF_ERROR(CheckRequest(request));
  const std::string& id = request.request_id();
  const LoadEntries named = registry_.Named(request.name());
  // A load that is being recovered is not joined until it is known to have survived.
  auto earlier = std::ranges::find_if(named, [&](const auto& entry) {
    return entry->request_ids.contains(id) && !entry->abandoned() &&
           entry->load.phase() != Phase::kRecovering;
  });
  const bool by_id = earlier != named.end();
  if (!by_id) {
    earlier = std::ranges::find_if(
        named, [](const auto& entry) { return entry->running() && !entry->recovered; });
  }
  if (earlier == named.end()) {
    WL_RETURN_IF_ERROR(CheckRoom());
    return AddRequest(request, now);
  }
  LoadEntry& entry = **earlier;
  if (!IsSameLoad(entry.load.request(), request)) {
    if (!by_id) WL_RETURN_IF_ERROR(CheckMayTakeName(request, "", entry.load.record()));
    return absl::AlreadyExistsError(
        by_id ? absl::StrCat("the request id ", Quote(id), " belongs to a different load")
              : absl::StrCat("a different load of ", Quote(request.name()),
                             " is running; wait for it, or cancel it"));
  }
  if (!id.empty() && entry.request_ids.size() < kMaxRequestIds) entry.request_ids.insert(id);
  return *earlier;
}

absl::StatusOr<Coordinator::Ticket> Coordinator::SubmitJob(
    internal::LoadRecord record, std::shared_ptr<const internal::WorkerMessage::Scanned> scanned,
    uint32_t scanner, absl::Time now) {
  WL_RETURN_IF_ERROR(CheckRequest(record.request()));
  record.set_id(next_id_++);
  std::shared_ptr<LoadEntry> entry = Add(std::move(record), now);
  entry->requested = absl::ToUnixMicros(now);
  if (scanned != nullptr) entry->load.StartFrom(std::move(scanned), scanner);
  return entry;
}

absl::StatusOr<Coordinator::Ticket> Coordinator::SubmitPlan(const v1::PlanRequest& plan,
                                                            absl::Time now) {
  v1::LoadRequest request;
  *request.mutable_spec() = plan.spec();
  request.mutable_spec()->clear_digest();
  request.mutable_spec()->clear_trace();
  request.set_hosts(plan.hosts());
  *request.mutable_workers() = plan.workers();
  if (plan.has_wait_seconds()) request.set_wait_seconds(plan.wait_seconds());
  WL_RETURN_IF_ERROR(CheckRequest(request));
  WL_RETURN_IF_ERROR(CheckRoom());
  if (plan.imagined_case() == v1::PlanRequest::IMAGINED_NOT_SET) return AddRequest(request, now);

  const HostShape shape{.kind = plan.has_cuda_devices() ? DeviceKind::kCuda : DeviceKind::kCpu,
                        .devices = plan.cuda_devices() + plan.cpu_devices()};
  const uint64_t devices = uint64_t{plan.hosts()} * shape.devices;
  if (devices == 0 || devices > kMaxImaginedDevices || !plan.workers().empty()) {
    return absl::InvalidArgumentError(absl::StrCat("imagined hosts are given by number, with 1 to ",
                                                   kMaxImaginedDevices, " devices in all"));
  }
  request.set_hosts(1);  // To read the headers.
  std::shared_ptr<LoadEntry> entry = AddRequest(request, now);
  entry->load.Imagine(std::vector(plan.hosts(), shape));
  return entry;
}

absl::Status Coordinator::CheckRoom() const {
  if (draining_) return Stopping();
  if (std::ranges::count_if(std::views::values(registry_.all()), &LoadEntry::running) <
      kMaxRunningLoads) {
    return absl::OkStatus();
  }
  return absl::ResourceExhaustedError(
      absl::StrCat(kMaxRunningLoads, " loads are running or waiting; try again when one ends"));
}

std::shared_ptr<LoadEntry> Coordinator::AddRequest(const v1::LoadRequest& request, absl::Time now) {
  internal::LoadRecord record;
  record.set_id(next_id_++);
  *record.mutable_request() = request;
  record.mutable_request()->DiscardUnknownFields();
  std::shared_ptr<LoadEntry> entry = Add(std::move(record), now);
  entry->requested = absl::ToUnixMicros(now);
  return entry;
}

std::shared_ptr<LoadEntry> Coordinator::Add(internal::LoadRecord record, absl::Time now) {
  auto entry = std::make_shared<LoadEntry>(Load(fleet_, timeouts_, std::move(record), now));
  if (const std::string& id = entry->load.request().request_id(); !id.empty()) {
    entry->request_ids.insert(id);
  }
  registry_.Add(entry);
  return entry;
}

absl::StatusOr<Coordinator::Ticket> Coordinator::Cancel(const std::string& name, absl::Status cause,
                                                        absl::Time now) {
  const LoadEntries named = registry_.Named(name);
  if (named.empty()) return NoSuchModel(name);
  Load& load = named.front()->load;
  if (load.phase() < Phase::kRecovering) load.Release(std::move(cause), now);
  if (absl::IsCancelled(load.outcome())) return named.front();
  return absl::FailedPreconditionError(
      absl::StrCat("no load of ", Quote(name), " can be cancelled: the latest ",
                   named.front()->live() ? "is past its commit; unload it instead" : "has ended"));
}

absl::StatusOr<Coordinator::Ticket> Coordinator::Unload(const std::string& name, absl::Time now) {
  LoadEntries named = registry_.Named(name);
  std::erase_if(named, [&](const auto& entry) { return !IsListed(*entry, fleet_); });
  if (named.empty()) return NoSuchModel(name);
  for (const std::shared_ptr<LoadEntry>& entry : named) {
    entry->unloaded = true;
    entry->load.Release(entry->load.phase() < Phase::kRecovering
                            ? absl::CancelledError("the load was cancelled by an unload")
                            : absl::OkStatus(),
                        now);
  }
  return named.front();
}

void Coordinator::AbandonPlan(const Ticket& ticket, absl::Time now) {
  if (LoadEntry* entry = registry_.Find(ticket->id()); entry != nullptr && entry->name().empty()) {
    entry->load.Release(absl::CancelledError("the client has gone"), now);
  }
}

void Coordinator::Drain(absl::Time now) {
  draining_ = true;
  for (const auto& [id, entry] : registry_.all()) {
    if (entry->load.phase() == Phase::kWaiting) entry->load.Release(Stopping(), now);
  }
}

void Coordinator::Receive(const std::string& worker, internal::WorkerMessage message,
                          absl::Time now) {
  if (message.has_state()) {
    if (message.state().id() == worker && !message.state().devices().empty()) {
      for (const internal::NameHistory& history : message.state().histories()) {
        histories_.Merge(history);
      }
      message.mutable_state()->clear_histories();
      fleet_.Update(std::move(*message.mutable_state()), now);
    }
  } else if (message.has_record()) {
    Adopt(worker, std::move(*message.mutable_record()), now);
  } else if (LoadEntry* entry = registry_.Find(LoadAnswered(message)); entry != nullptr) {
    entry->load.Receive(worker, message, now);
  }
}

void Coordinator::Adopt(const std::string& worker, internal::LoadRecord record, absl::Time now) {
  const internal::LoadTaskState* load_task = fleet_.LoadTaskOn(worker, record.id());
  const bool doubtful =
      record.request().workers().empty() && (load_task == nullptr || !WasCommitted(*load_task));
  LoadEntry* entry = registry_.Find(record.id());
  if (entry == nullptr) {
    entry = Add(record, now).get();
  } else if (doubtful || !entry->doubtful || entry->load.phase() != Phase::kRecovering) {
    return;
  }
  histories_.Merge(HistoryAtStart(record));
  entry->recovered = true;
  entry->doubtful = doubtful;
  entry->load.Adopt(std::move(record), now);
}

std::vector<Outgoing> Coordinator::Advance(absl::Time now) {
  if (const absl::Duration pause = now - std::exchange(advanced_, now); pause > kLongPause) {
    fleet_.DiscountPause(pause, now);
  }
  orphans_.AskAboutLoadTasks(now);
  // One load's step may be what another waits for.
  for (bool moved = true; moved;) {
    moved = false;
    for (const auto& [id, entry] : registry_.all()) {
      const auto before = std::pair(entry->load.phase(), entry->was_whole);
      entry->load.Advance(now);
      scheduler_.Decide(*entry, now);
      entry->load.Advance(now);
      moved = moved || before != std::pair(entry->load.phase(), entry->was_whole);
    }
  }
  orphans_.Drop(now);
  registry_.Prune(fleet_);
  ForgetOldWorkers(now);
  return fleet_.TakeOutbox();
}

void Coordinator::ForgetOldWorkers(absl::Time now) {
  std::set<std::string> old;
  for (const auto& [id, member] : fleet_.members()) {
    if (member.LostFor(now) > kRememberWorkers) old.insert(id);
  }
  if (old.empty()) return;
  for (const auto& [id, entry] : registry_.all()) {
    if (entry->load.phase() == Phase::kEnded) continue;
    for (const std::string& worker : entry->load.record().workers()) old.erase(worker);
  }
  for (const std::string& id : old) fleet_.Forget(id);
}

}  // namespace weightlift
