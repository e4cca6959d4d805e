#include "coordinator/transfer/repairs.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "loader/plan/record.h"

namespace weightlift {
namespace {

// The wait after a survey that led to no task.
constexpr absl::Duration kSurveyInterval = absl::Seconds(1);
constexpr uint32_t kMostFruitlessRounds = 5;

}  // namespace

absl::Status HostRepair::Advance(TaskBoard& board, uint32_t host,
                                 const internal::LoadTaskState& load_task, bool quiet,
                                 bool all_here, absl::Time now) {
  if (std::exchange(done_bytes_, load_task.done_bytes()) != load_task.done_bytes() || !quiet) {
    // The rest may be on its way, or with a relay that has yet to say so.
    next_survey_ = std::max(next_survey_, now + 2 * ReportInterval(board.hosts()));
  }
  if (!asked_) {
    asked_ = now >= next_survey_;
    if (asked_) board.RaiseSurvey(host);
    return absl::OkStatus();
  }
  if (load_task.exchange().survey() < board[host].survey) return absl::OkStatus();
  asked_ = false;

  uint64_t lacking = 0;
  for (const internal::Blocks& blocks : load_task.exchange().lacking()) {
    lacking += BlockRuns::FromWire(blocks, board.plan().blocks()).count();
  }
  if (lacking == 0) {
    next_survey_ = now + kSurveyInterval;
    return absl::OkStatus();
  }
  const bool progressed = lacking < lacked_blocks_ || done_bytes_ > had_bytes_;
  fruitless_rounds_ = progressed ? 0 : fruitless_rounds_ + 1;
  lacked_blocks_ = lacking;
  had_bytes_ = done_bytes_;
  if (fruitless_rounds_ >= kMostFruitlessRounds) {
    if (all_here) {
      return absl::UnavailableError(absl::StrCat(
          "its peers cannot reach it: it still lacks ", Count(lacking, "block"), " after ",
          kMostFruitlessRounds, " tries; check the network between the workers"));
    }
    // A host that is absent may be the one that can reach it.
    fruitless_rounds_ = 1;
    next_survey_ = now + kSurveyInterval;
  }
  const std::optional<uint32_t> lost = AssignTasks(board, host, load_task.exchange());
  ++rounds_;
  if (!lost.has_value()) return absl::OkStatus();
  if (all_here) {
    return absl::FailedPreconditionError(absl::StrCat(
        "it needs ", Printable(board.plan().plan().manifest().files()[*lost].name),
        ", and no host is left that is known to have the file that the load was planned for; "
        "repeat the load"));
  }
  lacked_blocks_ = UINT64_MAX;
  next_survey_ = now + kSurveyInterval;
  return absl::OkStatus();
}

std::optional<uint32_t> HostRepair::AssignTasks(TaskBoard& board, uint32_t host,
                                                const internal::ExchangeState& state) {
  std::optional<uint32_t> lost;
  std::optional<uint32_t> first_other;
  for (const internal::Blocks& blocks : state.lacking()) {
    if (blocks.source_id() >= board.plan().source_map().size()) continue;
    std::map<uint32_t, BlockRuns> shares;
    for (const auto& [file, runs] :
         BlockRuns::FromWire(blocks, board.plan().blocks()).ByFile(board.plan())) {
      const std::optional<uint32_t> sender = ChooseSender(board, host, blocks.source_id(), file);
      if (!sender.has_value()) {
        lost = file;
        continue;
      }
      shares[*sender].Append(runs);
      if (!first_other.has_value() && sender != host && !board.IsSourcePeer(*sender)) {
        first_other = sender;
      }
    }
    for (auto& [sender, runs] : shares) {
      board.Assign(sender, {.source_id = blocks.source_id(),
                            .runs = std::move(runs),
                            .only_for = host,
                            .stays = true});
    }
  }
  if (first_other.has_value()) last_sender_ = first_other;
  return lost;
}

std::optional<uint32_t> HostRepair::ChooseSender(const TaskBoard& board, uint32_t host,
                                                 uint32_t source_id, uint32_t file) const {
  std::optional<uint32_t> holder;
  const std::span<const uint32_t> holders = board.plan().source_map().HoldersOf(source_id);
  for (size_t i = 0; i < holders.size() && !holder.has_value(); ++i) {
    const uint32_t sender = board.hosts() + holders[(host + rounds_ + i) % holders.size()];
    if (board[sender].present && !board[sender].hung) holder = sender;
  }
  if (holder.has_value() && fruitless_rounds_ == 0) return holder;
  if (board.CanSend(host, source_id, file) && (!board[host].hung || fruitless_rounds_ > 0))
    return host;
  // Source peers and other hosts take turns, since either may be the only ones that can reach it.
  if (holder.has_value() && fruitless_rounds_ % 2 == 0) return holder;
  std::optional<uint32_t> last_resort = holder;
  for (uint32_t i = 1; i <= board.hosts(); ++i) {
    const uint32_t other = (last_sender_.value_or(host) + i) % board.hosts();
    if (!board[other].present || !board.CanSend(other, source_id, file)) continue;
    if (!board[other].hung) return other;
    last_resort = last_resort.value_or(other);
  }
  return last_resort;
}

}  // namespace weightlift
