#include "coordinator/transfer/transfer_scheduler.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "coordinator/transfer/work_stealing.h"
#include "loader/plan/record.h"

namespace weightlift {
namespace {

using internal::Command;
using internal::LoadTaskState;

// As often as senders report.
constexpr absl::Duration kStealInterval = absl::Milliseconds(50);

std::shared_ptr<const Command> OrdersFor(const TaskBoard& board, const Origin& origin,
                                         uint64_t load) {
  const uint32_t index = origin.sender;
  auto command = std::make_shared<Command>();
  command->set_load(load);
  command->set_for_peer_transfer(board.IsSourcePeer(index));
  internal::Orders& orders = *command->mutable_orders();
  orders.set_version(board[index].version);
  orders.set_survey(board[index].survey);
  orders.set_sender(index);
  orders.set_machine(origin.machine);
  orders.set_copies(origin.copies);
  orders.set_withdrawn_before(board.withdrawn_before());
  for (const TaskBoard::Task& task : board[index].tasks) {
    internal::Task& wire = *orders.add_tasks();
    wire.set_id(task.id);
    wire.mutable_blocks()->set_source_id(task.source_id);
    task.runs.ToWire(*wire.mutable_blocks());
    if (task.only_for.has_value()) wire.set_only_for(*task.only_for);
  }
  return command;
}

}  // namespace

absl::Status StalledError(absl::Duration stall, std::string_view doing) {
  return absl::DeadlineExceededError(absl::StrCat("it has stalled, with no progress for ",
                                                  absl::FormatDuration(stall), " while ", doing,
                                                  "; check its storage, or raise --stall-timeout"));
}

TransferScheduler::TransferScheduler(Context context, const internal::LoadRecord& record,
                                     Start start, absl::Time now)
    : context_(context),
      load_(record.id()),
      board_(context.plan, context.proofs, start.stage.resident_source().serves_size(),
             start.read_assignments),
      lines_(board_.size()),
      host_states_(board_.hosts()),
      origins_(std::move(start.origins)),
      total_bytes_(start.total_bytes),
      relay_watch_(board_.hosts(), context.timeouts.silence * 2 / 3),
      rate_watch_(std::move(start.volumes)),
      advanced_(now),
      progressed_(now),
      next_steal_(now) {
  const internal::ResidentSourceSpec& resident_source = start.stage.resident_source();
  if (!resident_source.has_record()) return;
  auto send_resident = std::make_shared<Command>();
  send_resident->set_load(load_);
  *send_resident->mutable_send_resident()->mutable_record() = record;
  *send_resident->mutable_send_resident()->mutable_resident_source() = resident_source;
  *send_resident->mutable_send_resident()->mutable_topology() = start.stage.topology();
  send_resident_ = std::move(send_resident);
  const SourceMap& source_map = context.plan.source_map();
  for (uint32_t source_id = 0; source_id < source_map.size(); ++source_id) {
    for (const uint32_t holder : source_map.HoldersOf(source_id)) {
      SenderLink& line = lines_[board_.hosts() + holder];
      line.worker = resident_source.record().workers(static_cast<int>(holder));
      const Member* member = context.fleet.Find(line.worker);
      line.serves = member != nullptr;
      if (line.serves) line.incarnation = member->state.incarnation();
    }
  }
}

absl::Status TransferScheduler::Advance(absl::Time now) {
  absl::Duration elapsed = now - std::exchange(advanced_, now);
  if (elapsed > kLongPause) progressed_ += std::exchange(elapsed, absl::ZeroDuration());
  if (!started()) elapsed = absl::ZeroDuration();
  const HostSummary summary = WatchHosts(elapsed, now);
  WatchSourcePeers(elapsed, now);
  const bool relay_is_slow =
      relay_watch_.Observe(host_states_, summary.all_receiving && !summary.addresses_changed, now);
  if (started() ? summary.addresses_changed || relay_is_slow : summary.all_listening) MakePeers();
  if (!started()) return CheckStall(now);

  if (!std::exchange(all_read_, summary.all_read) && all_read_) Conclude();
  if (rate_watch_.has_value()) WatchRates(summary, now);
  // A host that takes nothing in holds up every sender, and another would fare no better.
  if (summary.addresses_changed || !summary.all_receiving) board_.DiscountPause();
  if (now >= next_steal_) {
    next_steal_ = now + kStealInterval;
    const Timeouts& timeouts = context_.timeouts;
    StealWork(board_, std::min(timeouts.silence, timeouts.stall / 2), steal_rounds_++);
  }
  board_.PlaceOrphans();
  WL_RETURN_IF_ERROR(Repair(summary.all_here, now));
  for (uint32_t sender = 0; sender < board_.size(); ++sender) Instruct(sender, now);
  return CheckStall(now);
}

TransferScheduler::HostSummary TransferScheduler::WatchHosts(absl::Duration elapsed,
                                                             absl::Time now) {
  const absl::Duration silence = context_.timeouts.silence;
  HostSummary summary;
  for (uint32_t host = 0; host < board_.hosts(); ++host) {
    const Rank& rank = context_.ranks[host];
    SenderLink& line = lines_[host];
    if (line.worker != rank.worker || line.incarnation != rank.incarnation) {
      if (!line.worker.empty()) board_.MarkAbsent(host);
      relay_watch_.Forget(host);
      line = {.worker = rank.worker, .incarnation = rank.incarnation, .address = line.address};
    }
    const Member* member = context_.ranks.WorkerOf(host);
    const LoadTaskState* load_task = context_.ranks.LoadTaskOf(host);
    const bool listening = load_task != nullptr && load_task->has_exchange();
    const bool present = member != nullptr && rank.cleared && now - member->heard <= silence &&
                         (listening || !started());
    host_states_[host] = line.state = present && listening ? &load_task->exchange() : nullptr;
    summary.any_full = summary.any_full || rank.phase > LoadTaskState::READING;
    summary.all_punctual = summary.all_punctual && line.state != nullptr &&
                           rank.phase >= LoadTaskState::READING &&
                           now - member->heard < 3 * ReportInterval(board_.hosts());
    if (line.state != nullptr) summary.done_bytes += load_task->done_bytes();
    const std::string_view address =
        line.state != nullptr ? std::string_view(member->state.peer_address()) : "";
    if (line.address != address) {
      line.address = address;
      summary.addresses_changed = true;
    }
    // While a rank is missing, the request's wait_seconds applies, not the stall timeout.
    progressed_ = std::max(progressed_, rank.missing() ? now : rank.progressed);
    summary.all_read = summary.all_read && rank.phase > LoadTaskState::READING && !rank.missing();
    if (!present) {
      summary.all_here = false;
      line.repair = {};
      board_.MarkAbsent(host);
      continue;
    }
    summary.all_listening = summary.all_listening && listening;
    summary.all_receiving = summary.all_receiving && rank.phase >= LoadTaskState::READING &&
                            now - member->heard < silence / 2;
    if (board_.Observe(host, line.state, elapsed)) progressed_ = now;
  }
  return summary;
}

void TransferScheduler::WatchSourcePeers(absl::Duration elapsed, absl::Time now) {
  for (uint32_t sender = board_.hosts(); sender < board_.size(); ++sender) {
    SenderLink& line = lines_[sender];
    line.state = nullptr;
    const Member* member = line.serves ? context_.fleet.FindConnected(line.worker) : nullptr;
    const internal::PeerTransferState* peer_transfer =
        member == nullptr ? nullptr : member->PeerTransferTo(load_);
    if (peer_transfer != nullptr) {
      line.sent_bytes = std::max(line.sent_bytes, peer_transfer->exchange().counts().sent_bytes());
      if (peer_transfer->has_exchange()) line.stage_times = peer_transfer->exchange().stage_times();
      const auto& overflowed = peer_transfer->exchange().counts().overflowed_tensors();
      line.overflowed.insert(overflowed.begin(), overflowed.end());
    }
    if ((member != nullptr && member->state.incarnation() != line.incarnation) ||
        (peer_transfer != nullptr && peer_transfer->error().code() != 0)) {
      line.serves = false;
    }
    const Timeouts& timeouts = context_.timeouts;
    if (!line.serves || member == nullptr || now - member->heard > timeouts.silence) {
      board_.MarkAbsent(sender);
      continue;
    }
    if (peer_transfer == nullptr && now >= line.next_send_resident) {
      line.next_send_resident = now + timeouts.retry;
      context_.fleet.Send(line.worker, send_resident_);
    }
    if (peer_transfer != nullptr && peer_transfer->has_exchange())
      line.state = &peer_transfer->exchange();
    if (board_.Observe(sender, line.state, elapsed)) progressed_ = now;
  }
}

void TransferScheduler::WatchRates(const HostSummary& summary, absl::Time now) {
  const double left =
      1 - static_cast<double>(summary.done_bytes) / static_cast<double>(total_bytes_);
  // With fewer hosts reading, storage would seem to have slowed down.
  const bool steady = summary.all_punctual && !(rate_watch_->reads_locally() && summary.any_full);
  if (!rate_watch_->Observe(host_states_, steady, left, now)) return;
  rate_watch_->reads_locally() ? board_.ReadLocally() : board_.ResumeExchange();
}

void TransferScheduler::Conclude() {
  board_.WithdrawAll();
  // A relay's latest counts may be from before it passed the last chunks on.
  for (uint32_t host = 0; host < board_.hosts(); ++host) {
    if (RelayBacklog(host_states_[host]) > 0) board_.Renew(host);
  }
}

absl::Status TransferScheduler::Repair(bool all_here, absl::Time now) {
  // A sender that does not know that a host is back would drop what it is to send there.
  bool quiet = board_.IsClear() && !relay_watch_.IsBusy(host_states_);
  for (uint32_t sender = 0; quiet && sender < board_.size(); ++sender) {
    const internal::ExchangeState* state = lines_[sender].state;
    quiet = state == nullptr || board_[sender].hung || state->peers_version() >= peers_version_;
  }
  for (uint32_t host = 0; host < board_.hosts(); ++host) {
    if (lines_[host].state == nullptr || context_.ranks[host].phase != LoadTaskState::READING)
      continue;
    const absl::Status status = lines_[host].repair.Advance(
        board_, host, *context_.ranks.LoadTaskOf(host), quiet, all_here, now);
    if (!status.ok()) return Annotate(status, context_.ranks.LabelOf(host));
  }
  return absl::OkStatus();
}

void TransferScheduler::MakePeers() {
  auto command = std::make_shared<Command>();
  command->set_load(load_);
  command->mutable_peers()->set_version(++peers_version_);
  for (uint32_t host = 0; host < board_.hosts(); ++host) {
    command->mutable_peers()->add_addresses(lines_[host].address);
    if (relay_watch_.IsSlow(host)) command->mutable_peers()->add_slow_relays(host);
  }
  peers_ = command;
  command = std::make_shared<Command>(*command);
  command->set_for_peer_transfer(true);
  peers_for_peer_transfers_ = std::move(command);
}

void TransferScheduler::Instruct(uint32_t sender, absl::Time now) {
  SenderLink& line = lines_[sender];
  if (line.state == nullptr) return;
  const absl::Time again = now + context_.timeouts.retry;
  if (line.state->peers_version() < peers_version_ &&
      (line.peers_version < peers_version_ || now >= line.next_peers)) {
    line.peers_version = peers_version_;
    line.next_peers = again;
    context_.fleet.Send(line.worker,
                        board_.IsSourcePeer(sender) ? peers_for_peer_transfers_ : peers_);
  }
  if (board_[sender].current) return;
  // Made once for each version, so that no repeat brings back a task that has been left out.
  const bool fresh =
      line.orders == nullptr || line.orders->orders().version() != board_[sender].version;
  if (fresh) line.orders = OrdersFor(board_, origins_[sender], load_);
  if (!fresh && now < line.next_orders) return;
  line.next_orders = again;
  context_.fleet.Send(line.worker, line.orders);
}

absl::Status TransferScheduler::CheckStall(absl::Time now) const {
  const absl::Duration stall = context_.timeouts.stall;
  bool stalled = now - progressed_ > stall;
  // The likeliest cause first: a host that is silent or has no memory yet holds up all senders.
  const auto blame = [&](uint32_t host) {
    const Rank& rank = context_.ranks[host];
    const Member* member = context_.ranks.WorkerOf(host);
    const absl::Duration silent = member == nullptr ? absl::ZeroDuration() : now - member->heard;
    stalled = stalled || silent > stall;
    const bool busy = !board_[host].tasks.empty();
    return std::tuple(silent > stall / 2 ? silent : absl::ZeroDuration(), member == nullptr,
                      rank.phase < LoadTaskState::READING, busy && board_[host].reads > 0, busy,
                      !rank.staged.has_value(), !board_[host].current);
  };
  uint32_t culprit = 0;
  auto worst = blame(0);
  for (uint32_t host = 1; host < board_.hosts(); ++host) {
    if (const auto own = blame(host); own > worst) {
      worst = own;
      culprit = host;
    }
  }
  if (!stalled) return absl::OkStatus();
  return Annotate(StalledError(stall, "loading"), context_.ranks.LabelOf(culprit));
}

bool TransferScheduler::IsFinal() const {
  for (uint32_t sender = 0; sender < board_.size(); ++sender) {
    // A source peer that has no state yet has sent nothing.
    if (board_.IsSourcePeer(sender) && (lines_[sender].state == nullptr || board_[sender].hung))
      continue;
    if (!board_[sender].tasks.empty() || !board_[sender].current) return false;
  }
  return true;
}

std::vector<std::string> TransferScheduler::SourcePeers() const {
  std::vector<std::string> workers;
  for (const SenderLink& line : lines_) {
    if (line.sent_bytes > 0) workers.push_back(line.worker);
  }
  return workers;
}

std::vector<internal::StageTimes> TransferScheduler::AddCounts(v1::Report& report) const {
  std::vector<internal::StageTimes> all_stage_times;
  report.set_reassigned_blocks(board_.reassigned_blocks());
  if (const std::string seen = rate_watch_.has_value() ? rate_watch_->Describe() : "";
      !seen.empty()) {
    report.set_strategy_reason(absl::StrCat(report.strategy_reason(), " ", seen));
    if (rate_watch_->reads_locally()) report.set_strategy("local");
  }
  for (uint32_t sender = 0; sender < board_.size(); ++sender) {
    const SenderLink& line = lines_[sender];
    if (!board_.IsSourcePeer(sender)) {
      v1::HostReport& host = *report.mutable_hosts(static_cast<int>(sender));
      host.clear_storage_bytes();
      host.clear_sent_bytes();
      host.clear_received_bytes();
      const internal::ExchangeState& state = context_.ranks.LoadTaskOf(sender)->exchange();
      host.MergeFrom(state.counts());
      if (relay_watch_.IsSlow(sender))
        host.add_fallbacks("it was slow to pass chunks on; others got those another way");
      all_stage_times.push_back(state.stage_times());
    } else if (line.sent_bytes > 0) {
      v1::HostReport& source_peer = *report.add_lenders();
      source_peer.set_worker_id(line.worker);
      source_peer.set_sent_bytes(line.sent_bytes);
      source_peer.mutable_overflowed_tensors()->Assign(line.overflowed.begin(),
                                                       line.overflowed.end());
      all_stage_times.push_back(line.stage_times);
    }
  }
  return all_stage_times;
}

}  // namespace weightlift
