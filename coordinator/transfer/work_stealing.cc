#include "coordinator/transfer/work_stealing.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <optional>
#include <ranges>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "loader/plan/read_assignments.h"
#include "loader/plan/record.h"

namespace weightlift {
namespace {

using Sender = TaskBoard::Sender;
using Task = TaskBoard::Task;

// Blocks that a sender keeps beyond what it starts within the lag, so that it is not left idle
// itself.
constexpr uint64_t kMarginBlocks = 2;
constexpr size_t kTriesPerSender = 8;
constexpr int kMostDoublings = 10;
constexpr double kWorthAFile = 2;

// In blocks a second. A sender that has finished none yet may be about to.
double RateOf(const Sender& sender) {
  return (sender.recent_blocks + 0.5) / std::max(sender.recent_seconds, 1e-3);
}

// One round of StealWork: it pairs slow or stuck senders with idle ones.
class WorkStealer {
 public:
  WorkStealer(TaskBoard& board, absl::Duration timeout, uint64_t turn)
      : board_(board),
        timeout_(timeout),
        turn_(turn),
        lag_seconds_(2.5 * absl::ToDoubleSeconds(ReportInterval(board.hosts()))) {}

  void Run() {
    std::vector<std::pair<double, uint32_t>> laggards;
    for (uint32_t i = 0; i < board_.size(); ++i) {
      const Sender& sender = board_[i];
      if (sender.IsIdle()) (board_.IsSourcePeer(i) ? idle_source_peers_ : idle_hosts_).push_back(i);
      const double seconds = static_cast<double>(sender.CountUnstarted()) / RateOf(sender);
      if (sender.stuck_for >= timeout_ || seconds > slow_seconds_)
        laggards.emplace_back(seconds, i);
    }
    if (laggards.empty()) return;
    tries_ = kTriesPerSender * board_.size() / laggards.size();
    std::ranges::sort(laggards, std::greater());
    for (const auto& [seconds, laggard] : laggards) {
      if (!TakeOverFrom(laggard)) ShareOut(laggard);
    }
  }

 private:
  // Source peers come first, since they cost storage nothing.
  std::optional<uint32_t> FindIdle(uint32_t source_id, bool hosts_too,
                                   absl::FunctionRef<bool(uint32_t)> suits) {
    for (const std::vector<uint32_t>* idle : {&idle_source_peers_, &idle_hosts_}) {
      if (idle == &idle_source_peers_ ? source_id == kStorageSource : !hosts_too) continue;
      for (size_t i = 0; i < std::min(tries_, idle->size()); ++i) {
        const uint32_t sender = (*idle)[(turn_ * tries_ + cursor_ + i) % idle->size()];
        if (!board_[sender].IsIdle() || !suits(sender)) continue;
        cursor_ += i + 1;
        return sender;
      }
    }
    return std::nullopt;
  }

  bool TakeOverFrom(uint32_t laggard) {
    const absl::Duration stuck_for = board_[laggard].stuck_for;
    bool taken = false;
    for (size_t i = board_[laggard].tasks.size(); i-- > 0;) {
      const Task& task = board_[laggard].tasks[i];
      // Else, where every read takes longer than that, two senders would pass it back and forth.
      const absl::Duration timeout = timeout_ * (1 << std::min(task.takeovers, kMostDoublings));
      if (stuck_for < timeout) continue;
      const uint32_t file = board_.plan().FileOf(task.runs.From(task.done).first());
      const auto suits = [&](uint32_t sender) {
        return board_[sender].idle_for >= timeout && board_.CanSend(sender, task.source_id, file);
      };
      if (!FindIdle(task.source_id, /*hosts_too=*/true, suits).has_value()) continue;
      board_.TakeOver(laggard, i);
      taken = true;
    }
    return taken;
  }

  void ShareOut(uint32_t laggard) {
    const Sender& slow = board_[laggard];
    const double rate = RateOf(slow);
    const uint64_t unstarted = slow.CountUnstarted();
    const uint64_t margin = kMarginBlocks + static_cast<uint64_t>(std::ceil(rate * lag_seconds_));
    if (!slow.current || slow.recent_seconds < lag_seconds_ || unstarted <= margin ||
        static_cast<double>(unstarted) / rate <= slow_seconds_) {
      return;
    }
    // Steals from the last task in line.
    size_t which = slow.tasks.size();
    BlockRuns spare;
    while (which > 0 && spare.empty()) {
      const Task& task = slow.tasks[--which];
      if (!task.stays) spare = task.runs.From(task.started).Last(unstarted - margin);
    }
    if (spare.empty()) return;
    const uint32_t source_id = slow.tasks[which].source_id;
    const uint32_t last_file = board_.plan().FileOf(spare.limit() - 1);
    // Storage stands in for a source peer that has failed, not for one that is slow.
    const std::optional<uint32_t> helper =
        FindIdle(source_id, /*hosts_too=*/!board_.IsSourcePeer(laggard),
                 [&](uint32_t sender) { return board_.CanSend(sender, source_id, last_file); });
    if (!helper.has_value()) return;

    const double own_rate = board_[*helper].recent_seconds > 0 ? RateOf(board_[*helper]) : rate;
    spare = spare.Last(static_cast<uint64_t>(static_cast<double>(slow.CountUndone()) * own_rate /
                                             (own_rate + rate)));
    if (spare.empty()) return;
    uint64_t cut = spare.first();
    for (const auto& [file, runs] : spare.ByFile(board_.plan())) {
      if (!board_.CanSend(*helper, source_id, file)) cut = runs.limit();
    }
    // A file with two readers cannot be checked, which only a far quicker helper is worth.
    if (own_rate < kWorthAFile * rate && cut < spare.limit() &&
        WholeFileSlack(board_.plan().plan()) > 0) {
      const Range file = board_.plan().BlocksOf(board_.plan().FileOf(cut));
      const bool was_whole =
          slow.tasks[which].runs.first() <= file.begin && spare.limit() >= file.end;
      if (was_whole && cut > file.begin) cut = file.end;
      if (cut >= spare.limit()) return;
    }
    board_.Split(laggard, which, cut, *helper);
  }

  TaskBoard& board_;
  const absl::Duration timeout_;
  const uint64_t turn_;
  // How long it takes to learn a rate, and at most for a state to come and new orders to go back.
  const double lag_seconds_;
  // A sender that will have started all its blocks within this time is left alone.
  const double slow_seconds_ = 2 * lag_seconds_;
  std::vector<uint32_t> idle_hosts_;
  std::vector<uint32_t> idle_source_peers_;
  size_t tries_ = 0;
  size_t cursor_ = 0;
};

}  // namespace

void StealWork(TaskBoard& board, absl::Duration timeout, uint64_t turn) {
  WorkStealer(board, timeout, turn).Run();
}

}  // namespace weightlift
