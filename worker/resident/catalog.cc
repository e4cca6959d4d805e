#include "worker/resident/catalog.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"

namespace weightlift {
namespace {

using Stage = ResidentModel::Stage;

bool Answers(const ResidentModel& resident_model, uint64_t version) {
  const Stage stage = resident_model.stage();
  if (version == 0) return stage == Stage::kCommitted;
  return resident_model.version() == version && stage != Stage::kLoading;
}

absl::Status VersionsCouldMix(const ResidentModel& newest) {
  return absl::FailedPreconditionError(absl::StrCat(
      "no version is given, and this name had other weights before version ", newest.version(),
      ", which other ranks may hold; have all ranks attach with group=, or with one version. "
      "A program that is on its own can ask for version 0, the newest"));
}

}  // namespace

Catalog::Catalog(const Host& host) : devices_(host.devices.size()), sharing_(host.sharing) {
  for (const Device* device : host.devices) {
    if (device->info().kind == DeviceKind::kCuda) uuids_.push_back(device->info().uuid);
  }
}

void Catalog::Add(uint64_t load, std::shared_ptr<ResidentModel> resident_model) {
  const std::scoped_lock lock(mutex_);
  resident_models_.emplace(load, std::move(resident_model));
}

void Catalog::Remove(uint64_t load) {
  const std::scoped_lock lock(mutex_);
  resident_models_.erase(load);
}

void Catalog::NoteCommit() {
  const std::scoped_lock lock(mutex_);
  committed_.notify_all();
}

absl::Status Catalog::AwaitLater(const v1::AttachRequest& request,
                                 const std::stop_token& stop) const {
  const auto is_later = [&](const auto& entry) {
    const ResidentModel& model = *entry.second;
    return model.name() == request.name() && Answers(model, 0) && model.version() > request.after();
  };
  std::unique_lock lock(mutex_);
  if (committed_.wait(lock, stop, [&] { return std::ranges::any_of(resident_models_, is_later); }))
    return absl::OkStatus();
  return absl::CancelledError("the wait for a later version was ended");
}

std::shared_ptr<ResidentModel> Catalog::Find(uint64_t load) const {
  const std::scoped_lock lock(mutex_);
  const auto found = resident_models_.find(load);
  return found == resident_models_.end() ? nullptr : found->second;
}

absl::StatusOr<Grant> Catalog::Attach(const v1::AttachRequest& request, const Peer& peer,
                                      const std::stop_token& stop) const {
  if (request.name().empty()) return absl::InvalidArgumentError("the request names no model");
  if (!v1::AttachRequest::Mode_IsValid(request.mode())) {
    return absl::InvalidArgumentError(
        absl::StrCat("there is no mode ", static_cast<int>(request.mode()), "; use read or own"));
  }
  if (sharing_ != Sharing::kShareable) {
    return absl::FailedPreconditionError("this worker does not share its weights");
  }
  WL_ASSIGN_OR_RETURN(const uint32_t device, DeviceOf(request));
  const Access access = request.mode() == v1::AttachRequest::OWN ? Access::kWrite : Access::kRead;

  if (request.has_after()) WL_RETURN_IF_ERROR(AwaitLater(request, stop));
  ResidentModels dropped;
  while (true) {
    // Oldest first, so that a commit and the drop that follows it cannot hide both versions.
    std::shared_ptr<ResidentModel> best;
    for (std::shared_ptr<ResidentModel>& resident_model : Named(request.name())) {
      if (Answers(*resident_model, request.version()) &&
          std::ranges::count(dropped, resident_model) == 0) {
        best = std::move(resident_model);
      }
    }
    if (best == nullptr) return NotHere(request);
    if (request.version() == 0 && request.unpinned() && best->could_mix()) {
      return VersionsCouldMix(*best);
    }
    absl::StatusOr<Grant> grant = best->Attach(device, access, peer, stop);
    if (!absl::IsAborted(grant.status())) return grant;
    dropped.push_back(std::move(best));
  }
}

absl::StatusOr<uint32_t> Catalog::DeviceOf(const v1::AttachRequest& request) const {
  if (request.has_uuid()) {
    for (uint32_t i = 0; i < uuids_.size(); ++i) {
      if (absl::EqualsIgnoreCase(uuids_[i], request.uuid())) return i;
    }
    return absl::NotFoundError(
        absl::StrCat("this worker has no GPU ", Quote(request.uuid()), "; it has ",
                     uuids_.empty() ? "only host memory" : ListSome(uuids_)));
  }
  if (!request.has_local_device() && !uuids_.empty()) {
    return absl::InvalidArgumentError(
        absl::StrCat("the request names no GPU; this worker has ", ListSome(uuids_)));
  }
  if (request.local_device() < devices_) return request.local_device();
  return absl::NotFoundError(absl::StrCat("this worker has no device ", request.local_device(),
                                          "; it has ", Count(devices_, "device")));
}

Catalog::ResidentModels Catalog::Named(const std::string& name) const {
  ResidentModels named;
  const std::scoped_lock lock(mutex_);
  for (const auto& [load, resident_model] : resident_models_) {
    if (resident_model->name() == name) named.push_back(resident_model);
  }
  std::ranges::stable_sort(named, {}, &ResidentModel::order);
  return named;
}

absl::Status Catalog::NotHere(const v1::AttachRequest& request) const {
  std::set<std::string> there;
  bool loading = false;
  const std::scoped_lock lock(mutex_);
  for (const auto& [load, resident_model] : resident_models_) {
    const Stage stage = resident_model->stage();
    if (stage == Stage::kCommitted) {
      there.insert(
          absl::StrCat(Quote(resident_model->name()), " version ", resident_model->version()));
    } else if (stage != Stage::kDropped && resident_model->name() == request.name()) {
      loading = loading || request.version() == 0 || request.version() == resident_model->version();
    }
  }
  return absl::NotFoundError(absl::StrCat(
      "this worker has no ",
      request.version() == 0 ? "model " : absl::StrCat("version ", request.version(), " of "),
      Quote(request.name()), loading ? " yet, as it is still loading" : "", "; it holds ",
      there.empty() ? "none" : ListSome({there.begin(), there.end()})));
}

absl::StatusOr<std::vector<Hold>> Catalog::LockExclusive(const std::vector<uint64_t>& loads,
                                                         const std::stop_token& stop) const {
  ResidentModels found;
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& [load, resident_model] : resident_models_) {
      if (std::ranges::count(loads, load) > 0) found.push_back(resident_model);
    }
  }
  std::vector<Hold> exclusive_locks;
  for (const std::shared_ptr<ResidentModel>& resident_model : found) {
    WL_ASSIGN_OR_RETURN(exclusive_locks.emplace_back(), resident_model->LockExclusive(stop));
  }
  return exclusive_locks;
}

}  // namespace weightlift
