#include "worker/exchange/read_schedule.h"

#include <algorithm>
#include <utility>

namespace weightlift {
namespace {

bool IsValid(const internal::Task& task, const ExchangePlan& plan) {
  const auto& runs = task.blocks().runs();
  return runs.size() % 2 == 0 && std::ranges::is_sorted(runs) &&
         (runs.empty() || *runs.rbegin() <= plan.blocks()) &&
         task.blocks().source_id() < plan.source_map().size() &&
         task.only_for() < plan.plan().hosts().size();
}

}  // namespace

void ReadSchedule::Entry::Settle() {
  while (!runs.empty() && (runs.back().empty() || runs.back().end <= next.block)) runs.pop_back();
  next.block = runs.empty() ? end : std::max(next.block, runs.back().begin);
}

uint64_t ReadSchedule::Entry::done() const {
  return unfinished.empty() ? next.block : std::min(next.block, *unfinished.begin());
}

absl::Status ReadSchedule::Follow(const internal::Orders& orders, const ExchangePlan& plan) {
  if (orders.version() <= version_) return absl::OkStatus();
  if (!std::ranges::all_of(orders.tasks(), [&](const auto& task) { return IsValid(task, plan); })) {
    return absl::InvalidArgumentError("the coordinator's orders are for another plan");
  }
  version_ = orders.version();
  std::vector<Entry> earlier = std::exchange(entries_, {});
  for (const internal::Task& task : orders.tasks()) {
    Entry& entry = entries_.emplace_back();
    const auto known = std::ranges::find(earlier, task.id(), [](auto& e) { return e.next.task; });
    if (known != earlier.end()) {
      entry.next = known->next;
      entry.reach = known->reach;
      entry.unfinished = std::move(known->unfinished);
    } else {
      entry.next = {.task = task.id(), .source_id = task.blocks().source_id()};
      if (task.has_only_for()) entry.next.only_for = task.only_for();
    }
    const auto& runs = task.blocks().runs();
    for (int i = runs.size(); i > 0; i -= 2) entry.runs.push_back({runs[i - 2], runs[i - 1]});
    entry.end = runs.empty() ? 0 : *runs.rbegin();
    entry.Settle();
  }
  return absl::OkStatus();
}

bool ReadSchedule::HasNext() const {
  return std::ranges::any_of(entries_, [](const Entry& entry) { return !entry.runs.empty(); });
}

ReadTask ReadSchedule::Start() {
  Entry& entry = *std::ranges::find_if(entries_, [](const Entry& e) { return !e.runs.empty(); });
  entry.next.run_end = entry.runs.back().end;
  const ReadTask read_task = entry.next;
  entry.unfinished.insert(read_task.block);
  entry.reach = ++entry.next.block;
  entry.Settle();
  return read_task;
}

bool ReadSchedule::Finish(const ReadTask& read_task) {
  const auto entry =
      std::ranges::find(entries_, read_task.task, [](auto& e) { return e.next.task; });
  if (entry == entries_.end()) return false;
  entry->unfinished.erase(read_task.block);
  return entry->done() == entry->end;
}

void ReadSchedule::Report(internal::ExchangeState& state) const {
  state.set_orders_version(version_);
  for (const Entry& entry : entries_) {
    internal::ExchangeState::TaskState& task = *state.add_tasks();
    task.set_id(entry.next.task);
    task.set_started(std::max(entry.next.block, entry.reach));
    task.set_done(entry.done());
  }
}

}  // namespace weightlift
