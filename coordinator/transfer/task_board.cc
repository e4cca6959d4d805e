#include "coordinator/transfer/task_board.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

namespace weightlift {
namespace {

// The time constant of a sender's moving-average rate.
constexpr double kRateSeconds = 2;

}  // namespace

uint64_t TaskBoard::Sender::CountUnstarted() const {
  uint64_t count = 0;
  for (const Task& task : tasks) count += task.runs.CountFrom(task.started);
  return count;
}

uint64_t TaskBoard::Sender::CountUndone() const {
  uint64_t count = 0;
  for (const Task& task : tasks) count += task.runs.CountFrom(task.done);
  return count;
}

TaskBoard::TaskBoard(const ExchangePlan& plan, const FileProofs& proofs, uint32_t source_peers,
                     const ReadAssignments& read_assignments)
    : plan_(plan), proofs_(proofs), senders_(hosts() + source_peers) {
  for (const ReadAssignment& read_assignment : read_assignments.read_assignments) {
    const uint32_t sender = read_assignment.source_id == kStorageSource
                                ? read_assignment.sender
                                : hosts() + read_assignment.sender;
    // Since the reads were assigned, the sender may have been replaced, or its reference host lost.
    Task own{.source_id = read_assignment.source_id};
    if (read_assignment.for_itself) own.only_for = sender;
    Task unreadable = own;
    for (const auto& [file, runs] : BlockRuns(read_assignment.runs).ByFile(plan)) {
      (CanSend(sender, read_assignment.source_id, file) ? own : unreadable).runs.Append(runs);
    }
    Assign(sender, std::move(own));
    if (!unreadable.runs.empty()) orphans_.push_back(std::move(unreadable));
  }
}

bool TaskBoard::IsClear() const {
  return orphans_.empty() && handovers_.empty() &&
         std::ranges::all_of(senders_, [](const Sender& sender) { return sender.tasks.empty(); });
}

bool TaskBoard::CanSend(uint32_t sender, uint32_t source_id, uint32_t file) const {
  if (!IsSourcePeer(sender)) return proofs_.MayRead(sender, file);
  return std::ranges::binary_search(plan_.source_map().HoldersOf(source_id), sender - hosts());
}

bool TaskBoard::Observe(uint32_t index, const internal::ExchangeState* state,
                        absl::Duration elapsed) {
  Sender& sender = senders_[index];
  if (!std::exchange(sender.present, true)) orphans_tried_ = false;
  if (!sender.tasks.empty()) {
    const double seconds = absl::ToDoubleSeconds(elapsed);
    const double decay = std::exp(-seconds / kRateSeconds);
    sender.recent_blocks *= decay;
    sender.recent_seconds = sender.recent_seconds * decay + seconds;
    sender.stuck_for += elapsed;
  }
  sender.current = state != nullptr && state->orders_version() >= sender.version;
  if (state == nullptr) return false;
  HandOver(index, state);

  uint64_t finished = 0;
  for (const internal::ExchangeState::TaskState& reported : state->tasks()) {
    const auto task = std::ranges::lower_bound(sender.tasks, reported.id(), {}, &Task::id);
    if (task == sender.tasks.end() || task->id != reported.id()) continue;
    const uint64_t done = std::max(task->done, reported.done());
    finished += task->runs.CountFrom(task->done) - task->runs.CountFrom(done);
    task->done = done;
    task->started = std::max({task->started, reported.started(), done});
  }
  std::erase_if(sender.tasks, [](const Task& task) { return task.done >= task.runs.limit(); });
  sender.recent_blocks += static_cast<double>(finished);
  sender.reads = state->reads();
  // A source peer has no reads that would show that it is well again.
  if (sender.current && sender.reads == 0 && !IsSourcePeer(index)) sender.hung = false;
  if (finished > 0 || sender.tasks.empty()) sender.stuck_for = absl::ZeroDuration();
  sender.idle_for =
      sender.tasks.empty() && sender.IsIdle() ? sender.idle_for + elapsed : absl::ZeroDuration();
  return finished > 0;
}

void TaskBoard::MarkAbsent(uint32_t index) {
  Sender& sender = senders_[index];
  if (!sender.present && sender.tasks.empty()) return;
  HandOver(index, nullptr);
  for (const Task& task : sender.tasks) {
    if (task.only_for != index) orphans_.push_back(task.With(task.runs.From(task.done)));
  }
  orphans_tried_ = false;
  sender = {.version = sender.version + 1, .survey = sender.survey};
}

void TaskBoard::DiscountPause() {
  for (Sender& sender : senders_) sender.stuck_for = absl::ZeroDuration();
}

void TaskBoard::Assign(uint32_t index, Task task) {
  if (task.runs.empty()) return;
  task.id = next_id_++;
  task.started = task.done = task.runs.first();
  Sender& sender = senders_[index];
  sender.tasks.push_back(std::move(task));
  Renew(index);
  sender.idle_for = absl::ZeroDuration();
}

void TaskBoard::Split(uint32_t index, size_t which, uint64_t block, uint32_t to) {
  Sender& sender = senders_[index];
  Task& task = sender.tasks[which];
  handovers_.push_back({index, to, task.id, sender.version + 1, task.With(task.runs.From(block))});
  senders_[to].expecting = true;
  task.runs = task.runs.Before(block);
  std::erase_if(sender.tasks, [](const Task& left) { return left.runs.CountFrom(left.done) == 0; });
  Renew(index);
}

void TaskBoard::HandOver(uint32_t from, const internal::ExchangeState* state) {
  for (auto handover = handovers_.begin(); handover != handovers_.end();) {
    Task& tail = handover->tail;
    const bool own = handover->from == from;
    for (int i = 0; own && state != nullptr && i < state->tasks_size(); ++i) {
      if (state->tasks(i).id() == handover->id)
        tail.runs = tail.runs.From(state->tasks(i).started());
    }
    if (!own || (state != nullptr && state->orders_version() < handover->version)) {
      ++handover;
      continue;
    }
    senders_[handover->to].expecting = false;
    if (senders_[handover->to].present) {
      reassigned_blocks_ += tail.runs.count();
      Assign(handover->to, std::move(tail));
    } else {
      orphans_.push_back(std::move(tail));
      orphans_tried_ = false;
    }
    handover = handovers_.erase(handover);
  }
}

void TaskBoard::TakeOver(uint32_t index, size_t which) {
  Sender& sender = senders_[index];
  const auto task = sender.tasks.begin() + static_cast<ptrdiff_t>(which);
  ++orphans_.emplace_back(task->With(task->runs.From(task->done))).takeovers;
  orphans_tried_ = false;
  sender.tasks.erase(task);
  Renew(index);
  sender.hung = true;
  sender.stuck_for = absl::ZeroDuration();
}

void TaskBoard::PlaceOrphans() {
  if (orphans_.empty() || std::exchange(orphans_tried_, true)) return;
  std::vector<uint64_t> backlogs;
  backlogs.reserve(size());
  for (const Sender& sender : senders_) backlogs.push_back(sender.CountUndone());
  for (Task& task : orphans_) task.runs = Place(task, backlogs);
  const bool all_here = std::all_of(senders_.begin(), senders_.begin() + hosts(),
                                    [](const Sender& sender) { return sender.present; });
  std::erase_if(orphans_, [&](const Task& task) { return all_here || task.runs.empty(); });
}

std::vector<uint32_t> TaskBoard::Candidates(uint32_t source_id, uint32_t file) const {
  std::vector<uint32_t> able;
  for (const uint32_t holder : plan_.source_map().HoldersOf(source_id)) {
    const Sender& source_peer = senders_[hosts() + holder];
    if (source_peer.present && !source_peer.hung) able.push_back(hosts() + holder);
  }
  if (!able.empty()) return able;
  for (uint32_t host = 0; host < hosts(); ++host) {
    if (senders_[host].present && proofs_.MayRead(host, file)) able.push_back(host);
  }
  return able;
}

BlockRuns TaskBoard::Place(const Task& task, std::vector<uint64_t>& backlogs) {
  std::map<uint32_t, BlockRuns> shares;
  BlockRuns left;
  for (const auto& [file, runs] : task.runs.ByFile(plan_)) {
    const std::vector<uint32_t> able = Candidates(task.source_id, file);
    if (able.empty()) {
      left.Append(runs);
      continue;
    }
    const uint32_t best = std::ranges::min(
        able, {}, [&](uint32_t i) { return std::pair(senders_[i].hung, backlogs[i]); });
    shares[best].Append(runs);
    backlogs[best] += runs.count();
  }
  for (auto& [sender, runs] : shares) {
    reassigned_blocks_ += runs.count();
    Assign(sender, task.With(std::move(runs)));
  }
  return left;
}

void TaskBoard::WithdrawAll() {
  orphans_.clear();
  handovers_.clear();
  for (uint32_t index = 0; index < size(); ++index) {
    senders_[index].expecting = false;
    if (!std::exchange(senders_[index].tasks, {}).empty()) Renew(index);
  }
}

void TaskBoard::ReadLocally() {
  for (uint32_t index = 0; index < size(); ++index) {
    for (const Task& task : senders_[index].tasks) {
      suspended_.emplace_back(index, task.With(task.runs.From(task.done)));
    }
  }
  for (const Handover& handover : handovers_) suspended_.emplace_back(handover.to, handover.tail);
  WithdrawAll();
  withdrawn_before_ = next_id_;
  for (uint32_t host = 0; host < hosts(); ++host) {
    Task own{.only_for = host, .stays = true};
    for (uint32_t file = 0; file < plan_.plan().manifest().files().size(); ++file) {
      if (proofs_.MayRead(host, file)) own.runs.Append(plan_.BlocksOf(file));
    }
    Assign(host, std::move(own));
    Renew(host);
  }
}

void TaskBoard::ResumeExchange() {
  uint64_t first = plan_.blocks();
  for (const Sender& sender : senders_) {
    for (const Task& task : sender.tasks) first = std::min(first, task.done);
  }
  WithdrawAll();
  for (const auto& [index, task] : std::exchange(suspended_, {}))
    Assign(index, task.With(task.runs.From(first)));
}

void TaskBoard::RaiseSurvey(uint32_t host) {
  ++senders_[host].survey;
  Renew(host);
}

void TaskBoard::Renew(uint32_t index) {
  ++senders_[index].version;
  senders_[index].current = false;
}

}  // namespace weightlift
