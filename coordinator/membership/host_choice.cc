#include "coordinator/membership/host_choice.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/text.h"

namespace weightlift {
namespace {

bool IsUsable(const Member* member) {
  return member != nullptr && member->connected() && !member->state.draining();
}

HostChoice Conclude(std::vector<std::string> workers, const std::vector<std::string>& missing) {
  if (missing.empty()) return {.workers = std::move(workers)};
  return {.missing = ListSome(missing)};
}

HostChoice ChooseListed(const v1::LoadRequest& request, const Fleet& fleet) {
  std::vector<std::string> missing;
  for (const std::string& id : request.workers()) {
    if (IsUsable(fleet.Find(id))) continue;
    const bool draining = fleet.FindConnected(id) != nullptr;
    missing.push_back(absl::StrCat("worker ", id, draining ? " (shutting down)" : ""));
  }
  return Conclude({request.workers().begin(), request.workers().end()}, missing);
}

HostChoice ChooseByIndex(uint32_t hosts, const std::vector<const Member*>& usable) {
  std::map<uint32_t, std::vector<std::string>> claims;
  for (const Member* member : usable) {
    if (!member->state.has_host_index()) continue;
    claims[member->state.host_index()].push_back(member->state.id());
  }
  std::vector<std::string> workers;
  std::vector<std::string> missing;
  for (uint32_t index = 0; index < hosts; ++index) {
    const auto claim = claims.find(index);
    if (claim == claims.end()) {
      missing.push_back(absl::StrCat("host ", index));
    } else if (claim->second.size() > 1) {
      missing.push_back(
          absl::StrCat("host ", index, " (claimed by each of ", ListSome(claim->second), ")"));
    } else {
      workers.push_back(claim->second.front());
    }
  }
  return Conclude(std::move(workers), missing);
}

}  // namespace

std::vector<const Member*> InOrder(const Fleet& fleet) {
  std::vector<const Member*> members;
  members.reserve(fleet.members().size());
  for (const auto& [id, member] : fleet.members()) members.push_back(&member);
  std::ranges::sort(members, [](const Member* a, const Member* b) {
    const auto index = [](const Member* member) {
      return std::pair(!member->state.has_host_index(), member->state.host_index());
    };
    if (index(a) != index(b)) return index(a) < index(b);
    return strverscmp(a->state.id().c_str(), b->state.id().c_str()) < 0;
  });
  return members;
}

HostChoice ChooseHosts(const v1::LoadRequest& request, const Fleet& fleet) {
  if (!request.workers().empty()) return ChooseListed(request, fleet);
  std::vector<const Member*> usable = InOrder(fleet);
  std::erase_if(usable, [](const Member* member) { return !IsUsable(member); });
  if (!usable.empty() && usable.front()->state.has_host_index()) {
    return ChooseByIndex(request.hosts(), usable);
  }
  std::vector<std::string> workers;
  for (const Member* member : usable) {
    if (workers.size() < request.hosts()) workers.push_back(member->state.id());
  }
  if (workers.size() == request.hosts()) return {.workers = std::move(workers)};
  std::vector<std::string> gone;
  for (const auto& [id, member] : fleet.members()) {
    if (!IsUsable(&member)) gone.push_back(id);
  }
  return {.missing =
              absl::StrCat(request.hosts() - workers.size(), " of ", Count(request.hosts(), "host"),
                           " (registered: ", workers.empty() ? "none" : ListSome(workers),
                           gone.empty() ? "" : absl::StrCat("; gone: ", ListSome(gone)), ")")};
}

absl::Status CheckGpusDistinct(const std::vector<std::string>& workers, const Fleet& fleet) {
  std::map<std::string_view, std::string_view> holders;
  for (const std::string& worker : workers) {
    for (const internal::Device& device : fleet.Find(worker)->state.devices()) {
      if (!device.cuda()) continue;
      const auto [holder, is_new] = holders.emplace(device.uuid(), worker);
      if (is_new) continue;
      return absl::FailedPreconditionError(absl::StrCat(
          "the workers ", holder->second, " and ", worker, " both have ", device.uuid(),
          "; give workers on one machine their own GPUs, as with --devices cuda:0,1"));
    }
  }
  return absl::OkStatus();
}

}  // namespace weightlift
