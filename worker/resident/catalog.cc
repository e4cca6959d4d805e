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

using Stage = Residence::Stage;

bool Answers(const Residence& residence, uint64_t version) {
  const Stage stage = residence.stage();
  if (version == 0) return stage == Stage::kCommitted;
  return residence.version() == version && stage != Stage::kLoading;
}

absl::Status VersionsCouldMix(const Residence& newest) {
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

void Catalog::Add(uint64_t load, std::shared_ptr<Residence> residence) {
  const std::scoped_lock lock(mutex_);
  residences_.emplace(load, std::move(residence));
}

void Catalog::Remove(uint64_t load) {
  const std::scoped_lock lock(mutex_);
  residences_.erase(load);
}

std::shared_ptr<Residence> Catalog::Find(uint64_t load) const {
  const std::scoped_lock lock(mutex_);
  const auto found = residences_.find(load);
  return found == residences_.end() ? nullptr : found->second;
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

  Residences dropped;
  while (true) {
    // Oldest first, so that a commit and the drop that follows it cannot hide both versions.
    std::shared_ptr<Residence> best;
    for (std::shared_ptr<Residence>& residence : Named(request.name())) {
      if (Answers(*residence, request.version()) && std::ranges::count(dropped, residence) == 0) {
        best = std::move(residence);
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

Catalog::Residences Catalog::Named(const std::string& name) const {
  Residences named;
  const std::scoped_lock lock(mutex_);
  for (const auto& [load, residence] : residences_) {
    if (residence->name() == name) named.push_back(residence);
  }
  std::ranges::stable_sort(named, {}, &Residence::order);
  return named;
}

absl::Status Catalog::NotHere(const v1::AttachRequest& request) const {
  std::set<std::string> there;
  bool loading = false;
  const std::scoped_lock lock(mutex_);
  for (const auto& [load, residence] : residences_) {
    const Stage stage = residence->stage();
    if (stage == Stage::kCommitted) {
      there.insert(absl::StrCat(Quote(residence->name()), " version ", residence->version()));
    } else if (stage != Stage::kDropped && residence->name() == request.name()) {
      loading = loading || request.version() == 0 || request.version() == residence->version();
    }
  }
  return absl::NotFoundError(absl::StrCat(
      "this worker has no ",
      request.version() == 0 ? "model " : absl::StrCat("version ", request.version(), " of "),
      Quote(request.name()), loading ? " yet, as it is still loading" : "", "; it holds ",
      there.empty() ? "none" : ListSome({there.begin(), there.end()})));
}

absl::StatusOr<std::vector<Claim>> Catalog::Bar(const std::vector<uint64_t>& loads,
                                                const std::stop_token& stop) const {
  Residences found;
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& [load, residence] : residences_) {
      if (std::ranges::count(loads, load) > 0) found.push_back(residence);
    }
  }
  std::vector<Claim> bars;
  for (const std::shared_ptr<Residence>& residence : found) {
    WL_ASSIGN_OR_RETURN(bars.emplace_back(), residence->Bar(stop));
  }
  return bars;
}

}  // namespace weightlift
