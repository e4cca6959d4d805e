#include "worker/worker.h"

#include <algorithm>
#include <random>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/machine.h"
#include "base/text.h"
#include "loader/plan/record.h"
#include "loader/storage/server_wait.h"
#include "transport/transport.h"
#include "worker/load/load_task.h"
#include "worker/load/peer_transfer.h"
#include "worker/pools.h"
#include "worker/resident/catalog.h"

namespace weightlift {
namespace {

constexpr absl::Duration kIdleInterval = absl::Seconds(1);

uint64_t RandomIncarnation() {
  std::random_device random;
  return uint64_t{random()} << 32 | random();
}

Footprint Larger(Footprint a, const Footprint& b) {
  a.staging_bytes = std::max(a.staging_bytes, b.staging_bytes);
  for (size_t i = 0; i < a.device_bytes.size(); ++i) {
    a.device_bytes[i] = std::max(a.device_bytes[i], b.device_bytes[i]);
  }
  return a;
}

internal::WorkerMessage AnswerToTrace(const internal::Command& command, v1::Timeline timeline) {
  internal::WorkerMessage answer;
  answer.mutable_traced()->set_load(command.load());
  answer.mutable_traced()->set_of_peer_transfer(command.for_peer_transfer());
  *answer.mutable_traced()->mutable_timeline() = std::move(timeline);
  return answer;
}

}  // namespace

Worker::Worker(Options options)
    : options_(std::move(options)),
      incarnation_(RandomIncarnation()),
      catalog_(std::make_shared<Catalog>(options_.host)) {}

Worker::~Worker() {
  for (const auto& [id, task] : load_tasks_) task->Abandon();
}

void Worker::Handle(std::shared_ptr<const internal::Command> command, const LoadIo& io) {
  changed_ = true;
  if (command->has_send_resident() || command->for_peer_transfer())
    return HandlePeerTransfer(command);
  auto task = load_tasks_.find(command->load());
  if (task == load_tasks_.end()) {
    if (!command->has_scan() && !command->has_prepare()) return;
    task = load_tasks_.emplace(command->load(), NewLoadTask(*command, io)).first;
  }
  if (command->has_describe()) {
    *outbox_.emplace_back().mutable_record() = task->second->record();
  } else if (command->has_trace()) {
    outbox_.push_back(AnswerToTrace(*command, task->second->Trace()));
  } else {
    // A commit cannot be refused. The next load writes the log again, or fails.
    if (command->has_commit()) history_.Add(HistoryAtCommit(task->second->record())).IgnoreError();
    task->second->Handle(std::move(command));
  }
}

std::unique_ptr<LoadTask> Worker::NewLoadTask(const internal::Command& command, const LoadIo& io) {
  internal::LoadRecord record =
      command.has_scan() ? command.scan().record() : command.prepare().record();
  absl::Status refusal;
  if (draining_) refusal = absl::UnavailableError("it is shutting down, and takes no new load");
  if (record.id() != command.load()) {
    refusal = absl::InvalidArgumentError("the command has the record of another load");
    record.set_id(command.load());
  }
  const std::string& name = record.request().name();
  if (const uint64_t last = history_.histories().Of(name).last_version();
      record.version() > 0 && record.version() < last) {
    // The coordinator chose the number while this worker was away.
    refusal = absl::AbortedError(absl::StrCat("it has already had version ", last, " of ",
                                              Quote(name), ", so the number ", record.version(),
                                              " may be pinned to other weights; load again"));
  }
  if (refusal.ok()) refusal = history_.Add(HistoryAtStart(record));
  LoadIo own = io;
  if (!record.request().publisher().empty() && io.source.of_publisher) {
    own.source = io.source.of_publisher(record.request().publisher());
  }
  return std::make_unique<LoadTask>(
      LoadTask::Context{options_.host, std::move(own), *catalog_, options_.timeouts, OnChange()},
      command.load(), std::move(record), std::move(refusal));
}

void Worker::HandlePeerTransfer(const std::shared_ptr<const internal::Command>& command) {
  if (const auto peer_transfer = peer_transfers_.find(command->load());
      peer_transfer != peer_transfers_.end()) {
    if (command->has_trace())
      outbox_.push_back(AnswerToTrace(*command, peer_transfer->second->Trace()));
    peer_transfer->second->Handle(*command);
  } else if (command->has_send_resident()) {
    peer_transfers_[command->load()] = std::make_unique<PeerTransfer>(
        options_.host, catalog_->Find(command->send_resident().resident_source().record().id()),
        command, OnChange());
  }
}

std::function<void()> Worker::OnChange() {
  return [this] {
    changed_ = true;
    options_.wake();
  };
}

std::vector<internal::WorkerMessage> Worker::Collect(absl::Time now) {
  if (!changed_.exchange(false) && now < next_state_) return {};
  std::vector<internal::WorkerMessage> messages;
  const internal::WorkerState& state = *messages.emplace_back().mutable_state() = State(now);
  const bool busy =
      !state.peer_transfers().empty() ||
      std::ranges::any_of(state.load_tasks(), [](const internal::LoadTaskState& task) {
        return task.phase() < internal::LoadTaskState::STAGED || task.has_exchange();
      });
  size_t hosts = 0;
  for (const auto& [id, task] : load_tasks_) hosts = std::max(hosts, task->hosts());
  for (const auto& [id, transfer] : peer_transfers_) hosts = std::max(hosts, transfer->hosts());
  // Early, since the next call may be a whole interval away.
  next_state_ = now + (busy ? ReportInterval(hosts) - kPollInterval / 2 : kIdleInterval);
  std::ranges::move(std::exchange(outbox_, {}), std::back_inserter(messages));
  for (const auto& [id, task] : load_tasks_) {
    std::ranges::move(task->TakeAnswers(), std::back_inserter(messages));
  }
  return messages;
}

void Worker::Drain() { changed_ = draining_ = true; }

// A load task that is being dropped may be waiting for storage that never answers.
bool Worker::IsBusy() const {
  return !peer_transfers_.empty() || std::ranges::any_of(load_tasks_, [](const auto& entry) {
    const std::optional<internal::LoadTaskState> task = entry.second->State();
    return task.has_value() && task->phase() < internal::LoadTaskState::COMMITTED;
  });
}

void Worker::Reconnected() { changed_ = history_due_ = true; }

internal::WorkerState Worker::State(absl::Time now) {
  internal::WorkerState state;
  state.set_id(options_.host.worker_id);
  state.set_incarnation(incarnation_);
  state.set_sequence(++sequence_);
  state.set_label(options_.label);
  state.set_machine(MachineId());
  state.set_draining(draining_);
  if (options_.host_index.has_value()) state.set_host_index(*options_.host_index);
  if (std::exchange(history_due_, false)) {
    for (const auto& [name, history] : history_.histories().all()) *state.add_histories() = history;
  }
  std::erase_if(load_tasks_, [&](const auto& entry) {
    std::optional<internal::LoadTaskState> task = entry.second->State();
    if (!task.has_value()) return true;
    task->set_steps(task->steps() + ServerWaitSteps());
    *state.add_load_tasks() = *std::move(task);
    return false;
  });
  std::erase_if(peer_transfers_, [&](const auto& entry) {
    std::optional<internal::PeerTransferState> peer_transfer = entry.second->State();
    if (peer_transfer.has_value()) *state.add_peer_transfers() = *peer_transfer;
    return !peer_transfer.has_value();
  });
  if (options_.host.transport != nullptr)
    state.set_peer_address(options_.host.transport->address());
  // After the load tasks, so that the pools reflect whatever those say they have taken or freed. A
  // promise may be made or kept while they are read, and counts in either case.
  Footprint promised = Promised();
  if (options_.pools_lifetime == absl::ZeroDuration() || now >= pools_expiry_) {
    pools_expiry_ = now + options_.pools_lifetime;
    pools_.Clear();
    AddPools(options_.host, pools_);
  }
  state.MergeFrom(pools_);
  AddPromises(Larger(std::move(promised), Promised()), state);
  if (options_.memory_limit.has_value()) AddLimitPools(*options_.memory_limit, state);
  state.set_clock_ns(
      std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count());
  return state;
}

Footprint Worker::Promised() const {
  Footprint total{.device_bytes = std::vector<uint64_t>(options_.host.devices.size())};
  for (const auto& [id, task] : load_tasks_) {
    const Footprint promised = task->Promised();
    total.staging_bytes += promised.staging_bytes;
    for (size_t i = 0; i < promised.device_bytes.size(); ++i) {
      total.device_bytes[i] += promised.device_bytes[i];
    }
  }
  return total;
}

}  // namespace weightlift
