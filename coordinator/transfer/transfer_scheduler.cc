#include "coordinator/transfer/transfer_scheduler.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "coordinator/transfer/work_stealing.h"

namespace weightlift {
namespace {

using internal::Command;
using internal::Part;

// As often as senders report.
constexpr absl::Duration kReliefInterval = absl::Milliseconds(50);

std::shared_ptr<const Command> OrdersFor(const TaskBoard& board, uint32_t index, uint64_t load) {
  auto command = std::make_shared<Command>();
  command->set_load(load);
  command->set_for_loan(board.IsLender(index));
  internal::Orders& orders = *command->mutable_orders();
  orders.set_version(board[index].version);
  orders.set_survey(board[index].survey);
  for (const TaskBoard::Task& task : board[index].tasks) {
    internal::Task& wire = *orders.add_tasks();
    wire.set_id(task.id);
    wire.mutable_blocks()->set_supply(task.supply);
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

Director::Director(Context context, const internal::LoadRecord& record,
                   const internal::Lending& lending, const Duties& duties, absl::Time now)
    : context_(context),
      load_(record.id()),
      board_(context.plan, context.proofs, lending.lends_size(), duties),
      lines_(board_.size()),
      advanced_(now),
      progressed_(now),
      next_relief_(now) {
  if (!lending.has_record()) return;
  auto lend = std::make_shared<Command>();
  lend->set_load(load_);
  *lend->mutable_lend()->mutable_record() = record;
  *lend->mutable_lend()->mutable_lending() = lending;
  for (const std::string& worker : record.workers()) {
    lend->mutable_lend()->add_addresses(context.fleet.Find(worker)->state.peer_address());
  }
  lend_ = std::move(lend);
  const Supplies& supplies = context.plan.supplies();
  for (uint32_t supply = 0; supply < supplies.size(); ++supply) {
    for (const uint32_t holder : supplies.HoldersOf(supply)) {
      Line& line = lines_[board_.hosts() + holder];
      line.worker = lending.record().workers(static_cast<int>(holder));
      const Member* member = context.fleet.Find(line.worker);
      line.lends = member != nullptr;
      if (line.lends) line.incarnation = member->state.incarnation();
    }
  }
}

absl::Status Director::Advance(absl::Time now) {
  absl::Duration elapsed = now - std::exchange(advanced_, now);
  if (elapsed > kLongPause) progressed_ += std::exchange(elapsed, absl::ZeroDuration());
  if (!started()) elapsed = absl::ZeroDuration();
  const Outlook outlook = WatchHosts(elapsed, now);
  WatchLenders(elapsed, now);
  if (started() ? outlook.addresses_changed : outlook.all_listening) MakePeers();
  if (!started()) return CheckStall(now);

  if (outlook.all_read) board_.WithdrawAll();
  // A host that takes nothing in holds up every sender, and another would fare no better.
  if (outlook.addresses_changed || !outlook.all_receiving) board_.Excuse();
  if (now >= next_relief_) {
    next_relief_ = now + kReliefInterval;
    const Timeouts& timeouts = context_.timeouts;
    RelieveSenders(board_, std::min(timeouts.silence, timeouts.stall / 2), reliefs_++);
  }
  board_.PlaceOrphans();
  WL_RETURN_IF_ERROR(Repair(outlook.all_here, now));
  for (uint32_t sender = 0; sender < board_.size(); ++sender) Instruct(sender, now);
  return CheckStall(now);
}

Director::Outlook Director::WatchHosts(absl::Duration elapsed, absl::Time now) {
  const absl::Duration silence = context_.timeouts.silence;
  Outlook outlook;
  for (uint32_t host = 0; host < board_.hosts(); ++host) {
    const Seat& seat = context_.seats[host];
    Line& line = lines_[host];
    if (line.worker != seat.worker || line.incarnation != seat.incarnation) {
      if (!line.worker.empty()) board_.MarkAbsent(host);
      line = {.worker = seat.worker, .incarnation = seat.incarnation, .address = line.address};
    }
    const Member* member = context_.seats.Occupant(host);
    const Part* part = context_.seats.PartOf(host);
    const bool listening = part != nullptr && part->has_exchange();
    const bool present = member != nullptr && seat.cleared && now - member->heard <= silence &&
                         (listening || !started());
    line.state = present && listening ? &part->exchange() : nullptr;
    const std::string_view address =
        line.state != nullptr ? std::string_view(member->state.peer_address()) : "";
    if (line.address != address) {
      line.address = address;
      outlook.addresses_changed = true;
    }
    // While a seat is vacant, the load waits by another clock.
    progressed_ = std::max(progressed_, seat.vacant() ? now : seat.progressed);
    outlook.all_read = outlook.all_read && seat.phase > Part::READING && !seat.vacant();
    if (!present) {
      outlook.all_here = false;
      line.repair = {};
      board_.MarkAbsent(host);
      continue;
    }
    outlook.all_listening = outlook.all_listening && listening;
    outlook.all_receiving =
        outlook.all_receiving && seat.phase >= Part::READING && now - member->heard < silence / 2;
    if (board_.Observe(host, line.state, elapsed)) progressed_ = now;
  }
  return outlook;
}

void Director::WatchLenders(absl::Duration elapsed, absl::Time now) {
  for (uint32_t sender = board_.hosts(); sender < board_.size(); ++sender) {
    Line& line = lines_[sender];
    line.state = nullptr;
    const Member* member = line.lends ? context_.fleet.FindConnected(line.worker) : nullptr;
    const internal::Loan* loan = member == nullptr ? nullptr : member->LoanTo(load_);
    if (loan != nullptr) {
      line.sent_bytes = std::max(line.sent_bytes, loan->exchange().counts().sent_bytes());
      if (loan->has_exchange()) line.effort = loan->exchange().effort();
      const auto& overflowed = loan->exchange().counts().overflowed_tensors();
      line.overflowed.insert(overflowed.begin(), overflowed.end());
    }
    if ((member != nullptr && member->state.incarnation() != line.incarnation) ||
        (loan != nullptr && loan->error().code() != 0)) {
      line.lends = false;
    }
    const Timeouts& timeouts = context_.timeouts;
    if (!line.lends || member == nullptr || now - member->heard > timeouts.silence) {
      board_.MarkAbsent(sender);
      continue;
    }
    if (loan == nullptr && now >= line.next_lend) {
      line.next_lend = now + timeouts.retry;
      context_.fleet.Send(line.worker, lend_);
    }
    if (loan != nullptr && loan->has_exchange()) line.state = &loan->exchange();
    if (board_.Observe(sender, line.state, elapsed)) progressed_ = now;
  }
}

absl::Status Director::Repair(bool all_here, absl::Time now) {
  // A sender that does not know that a host is back would drop what it is to send there.
  bool quiet = board_.IsClear();
  for (uint32_t sender = 0; quiet && sender < board_.size(); ++sender) {
    const internal::ExchangeState* state = lines_[sender].state;
    quiet = state == nullptr || board_[sender].hung || state->peers_version() >= peers_version_;
  }
  for (uint32_t host = 0; host < board_.hosts(); ++host) {
    if (lines_[host].state == nullptr || context_.seats[host].phase != Part::READING) continue;
    const absl::Status status = lines_[host].repair.Advance(
        board_, host, *context_.seats.PartOf(host), quiet, all_here, now);
    if (!status.ok()) return Annotate(status, context_.seats.LabelOf(host));
  }
  return absl::OkStatus();
}

void Director::MakePeers() {
  auto command = std::make_shared<Command>();
  command->set_load(load_);
  command->mutable_peers()->set_version(++peers_version_);
  for (uint32_t host = 0; host < board_.hosts(); ++host) {
    command->mutable_peers()->add_addresses(lines_[host].address);
  }
  peers_ = command;
  command = std::make_shared<Command>(*command);
  command->set_for_loan(true);
  peers_for_loans_ = std::move(command);
}

void Director::Instruct(uint32_t sender, absl::Time now) {
  Line& line = lines_[sender];
  if (line.state == nullptr) return;
  const absl::Time again = now + context_.timeouts.retry;
  if (line.state->peers_version() < peers_version_ &&
      (line.peers_version < peers_version_ || now >= line.next_peers)) {
    line.peers_version = peers_version_;
    line.next_peers = again;
    context_.fleet.Send(line.worker, board_.IsLender(sender) ? peers_for_loans_ : peers_);
  }
  if (board_[sender].current) return;
  // Made once for each version, so that no repeat brings back a task that has been left out.
  const bool fresh =
      line.orders == nullptr || line.orders->orders().version() != board_[sender].version;
  if (fresh) line.orders = OrdersFor(board_, sender, load_);
  if (!fresh && now < line.next_orders) return;
  line.next_orders = again;
  context_.fleet.Send(line.worker, line.orders);
}

absl::Status Director::CheckStall(absl::Time now) const {
  const absl::Duration stall = context_.timeouts.stall;
  bool stalled = now - progressed_ > stall;
  // The likeliest cause first: a host that is silent or has no memory yet holds up all senders.
  const auto blame = [&](uint32_t host) {
    const Seat& seat = context_.seats[host];
    const Member* member = context_.seats.Occupant(host);
    const absl::Duration silent = member == nullptr ? absl::ZeroDuration() : now - member->heard;
    stalled = stalled || silent > stall;
    const bool busy = !board_[host].tasks.empty();
    return std::tuple(silent > stall / 2 ? silent : absl::ZeroDuration(), member == nullptr,
                      seat.phase < Part::READING, busy && board_[host].reads > 0, busy,
                      !seat.staged.has_value(), !board_[host].current);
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
  return Annotate(StalledError(stall, "loading"), context_.seats.LabelOf(culprit));
}

bool Director::IsFinal() const {
  for (uint32_t sender = 0; sender < board_.size(); ++sender) {
    // A lender that has no state yet has sent nothing.
    if (board_.IsLender(sender) && (lines_[sender].state == nullptr || board_[sender].hung))
      continue;
    if (!board_[sender].tasks.empty() || !board_[sender].current) return false;
  }
  return true;
}

std::vector<std::string> Director::Lenders() const {
  std::vector<std::string> workers;
  for (const Line& line : lines_) {
    if (line.sent_bytes > 0) workers.push_back(line.worker);
  }
  return workers;
}

std::vector<internal::Effort> Director::AddCounts(v1::Report& report) const {
  std::vector<internal::Effort> efforts;
  report.set_reassigned_blocks(board_.reassigned_blocks());
  for (uint32_t sender = 0; sender < board_.size(); ++sender) {
    const Line& line = lines_[sender];
    if (!board_.IsLender(sender)) {
      v1::HostReport& host = *report.mutable_hosts(static_cast<int>(sender));
      host.clear_storage_bytes();
      host.clear_sent_bytes();
      host.clear_received_bytes();
      const internal::ExchangeState& state = context_.seats.PartOf(sender)->exchange();
      host.MergeFrom(state.counts());
      efforts.push_back(state.effort());
    } else if (line.sent_bytes > 0) {
      v1::HostReport& lender = *report.add_lenders();
      lender.set_worker_id(line.worker);
      lender.set_sent_bytes(line.sent_bytes);
      lender.mutable_overflowed_tensors()->Assign(line.overflowed.begin(), line.overflowed.end());
      efforts.push_back(line.effort);
    }
  }
  return efforts;
}

}  // namespace weightlift
