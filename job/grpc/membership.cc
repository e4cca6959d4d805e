#include "job/grpc/membership.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/text.h"

namespace weightlift {
namespace {

// One call may have been on its way when its process died.
constexpr int kCallsThatProveLife = 2;
constexpr size_t kMostRivals = 1024;

absl::Status IndexTaken(const internal::HeartbeatRequest& caller, const std::string& holder) {
  return absl::AlreadyExistsError(absl::StrCat("two processes have the index ", caller.index(),
                                               ": ", Printable(holder), " is running, and so ",
                                               Printable(caller.label()), " is refused"));
}

std::string OptionOf(const internal::HeartbeatRequest& host, const std::string& name) {
  const auto found = host.options().find(name);
  return found == host.options().end() ? "not given" : found->second;
}

// Empty if there is none.
std::string DifferenceIn(const std::string& name, const internal::HeartbeatRequest& caller,
                         const internal::HeartbeatRequest& host_zero) {
  const std::string its = OptionOf(caller, name);
  const std::string right = OptionOf(host_zero, name);
  return its == right ? "" : absl::StrCat(name, " is ", its, ", but on host 0 ", right);
}

std::string DoesNotBelong(const internal::HeartbeatRequest& caller,
                          const internal::HeartbeatRequest& host_zero, std::string_view why) {
  return Printable(absl::StrCat(caller.label(), " does not belong to the job of ",
                                host_zero.label(), ": ", why));
}

}  // namespace

Membership::Membership(uint32_t hosts, internal::HeartbeatRequest host_zero)
    : host_zero_(std::move(host_zero)), holders_(hosts) {}

absl::Status Membership::CheckOptions(const internal::HeartbeatRequest& caller) const {
  std::set<std::string> names;
  for (const internal::HeartbeatRequest* host : {&caller, &host_zero_}) {
    for (const auto& [name, value] : host->options()) names.insert(name);
  }
  std::vector<std::string> differences;
  for (const std::string& name : names) {
    std::string difference = DifferenceIn(name, caller, host_zero_);
    if (!difference.empty()) differences.push_back(std::move(difference));
  }
  if (differences.empty() && caller.index() < holders_.size()) return absl::OkStatus();
  return absl::InvalidArgumentError(DoesNotBelong(
      caller, host_zero_,
      differences.empty() ? "its index is too high" : absl::StrJoin(differences, "; ")));
}

absl::StatusOr<Membership::Standing> Membership::Admit(const internal::HeartbeatRequest& caller,
                                                       absl::Time now) {
  if (const std::string job = DifferenceIn(kJobId, caller, host_zero_); !job.empty()) {
    return absl::UnavailableError(DoesNotBelong(caller, host_zero_, job));
  }
  if (caller.index() == 0 && caller.process() != host_zero_.process()) {
    return IndexTaken(caller, host_zero_.label());
  }
  if (absl::Status options = CheckOptions(caller); !options.ok()) return options;
  std::optional<Holder>& holder = holders_[caller.index()];
  if (holder.has_value() && holder->process == caller.process()) {
    holder->called = now;
    for (auto& [process, calls] : holder->rivals) calls = std::min(calls + 1, kCallsThatProveLife);
    // Never back, since calls can overtake each other.
    if (holder->informed || !caller.informed()) return Standing::kUnchanged;
    holder->informed = true;
    return Standing::kChanged;
  }
  if (holder.has_value() && holder->IsPresent(now)) {
    if (holder->rivals.size() > kMostRivals) holder->rivals.clear();
    if (holder->rivals[caller.process()] < kCallsThatProveLife) return Standing::kContested;
    return IndexTaken(caller, holder->label);
  }
  holder = Holder{.process = caller.process(),
                  .label = caller.label(),
                  .called = now,
                  .informed = caller.informed()};
  return Standing::kChanged;
}

void Membership::HangUp(const internal::HeartbeatRequest& caller) {
  if (caller.index() >= holders_.size()) return;
  std::optional<Holder>& holder = holders_[caller.index()];
  if (holder.has_value() && holder->process == caller.process()) {
    holder->called = absl::InfinitePast();
  }
}

bool Membership::IsPresent(uint32_t index, absl::Time now) const {
  if (index >= holders_.size()) return false;
  const std::optional<Holder>& holder = holders_[index];
  return holder.has_value() && holder->IsPresent(now);
}

bool Membership::HasUninformed(bool absent_too, absl::Time now) const {
  return std::ranges::any_of(holders_, [&](const std::optional<Holder>& holder) {
    return holder.has_value() && !holder->informed && (absent_too || holder->IsPresent(now));
  });
}

}  // namespace weightlift
