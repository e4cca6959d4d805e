#include "cli/one_shot_rejoin.h"

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/status.h"
#include "base/text.h"
#include "cli/console.h"
#include "cli/signals.h"
#include "loader/plan/spec.h"

namespace weightlift {
namespace {

// Gives the worker the commands that its part of the load took the first time.
class Rejoin {
 public:
  Rejoin(Worker& worker, const Waker& waker, const internal::LoadRecord& record,
         absl::Duration stall_timeout)
      : worker_(worker), waker_(waker), record_(record), stall_timeout_(stall_timeout) {}

  absl::Status Run() {
    worker_.Reconnected();
    const internal::WorkerState state = worker_.Collect(SteadyNow()).front().state();
    if (const internal::LoadTaskState* load_task = PartIn(state); load_task != nullptr) {
      if (load_task->phase() == internal::LoadTaskState::COMMITTED) return absl::OkStatus();
      return absl::AbortedError("this host's part of the load is not committed");
    }
    Say("the job has loaded already; reading this host's part from storage");
    absl::Status status = Reload(state);
    if (status.ok() || absl::IsCancelled(status)) return status;
    return {status.code(), absl::StrCat("cannot rejoin the running job: ", status.message(),
                                        "; restart all of its hosts")};
  }

 private:
  using Message = internal::WorkerMessage;

  const internal::LoadTaskState* PartIn(const internal::WorkerState& state) const {
    const auto load_task =
        std::ranges::find(state.load_tasks(), record_.id(), &internal::LoadTaskState::load);
    return load_task == state.load_tasks().end() ? nullptr : &*load_task;
  }

  absl::Status CheckDevices(const internal::WorkerState& state) const {
    if (std::cmp_greater_equal(state.host_index(), record_.hosts_size())) {
      return absl::FailedPreconditionError("its load has no host with this index");
    }
    const internal::LoadRecord::Host& shape = record_.hosts(static_cast<int>(state.host_index()));
    if (std::cmp_equal(shape.devices(), state.devices_size())) return absl::OkStatus();
    return absl::FailedPreconditionError(absl::StrCat("this host had ",
                                                      Count(shape.devices(), "device"),
                                                      ", and now has ", state.devices_size()));
  }

  absl::Status CheckSameFiles(const Message::Scanned& scanned) const {
    WL_RETURN_IF_ERROR(FromError(scanned.not_found()));
    if (record_.fingerprint().empty()) {
      return absl::FailedPreconditionError(
          "the storage does not say whether the checkpoint has changed since it was loaded");
    }
    if (scanned.fingerprint() == record_.fingerprint()) return absl::OkStatus();
    return absl::FailedPreconditionError(
        "the checkpoint has changed since it was loaded, or this host has another copy of it");
  }

  absl::Status Reload(const internal::WorkerState& state) {
    WL_RETURN_IF_ERROR(CheckDevices(state));
    internal::Command command;
    *command.mutable_scan()->mutable_record() = record_;
    WL_ASSIGN_OR_RETURN(const Message answer, Ask(command, Message::kScanned));
    WL_RETURN_IF_ERROR(CheckSameFiles(answer.scanned()));
    *command.mutable_prepare()->mutable_record() = record_;
    command.mutable_prepare()->set_manifest(answer.scanned().manifest());
    WL_RETURN_IF_ERROR(Ask(command, Message::kPrepared).status());
    command.mutable_stage();
    WL_RETURN_IF_ERROR(Ask(command, Message::kStaged).status());
    command.mutable_commit()->set_overflowed(record_.overflowed());
    WL_ASSIGN_OR_RETURN(const Message last, Ask(command, Message::kState));
    const internal::LoadTaskState* load_task = PartIn(last.state());
    if (load_task != nullptr && load_task->phase() == internal::LoadTaskState::COMMITTED)
      return absl::OkStatus();
    return absl::AbortedError("its part could not be committed");
  }

  absl::StatusOr<Message> Ask(internal::Command command, Message::BodyCase answer) {
    command.set_load(record_.id());
    worker_.Handle(std::make_shared<const internal::Command>(std::move(command)));
    uint64_t steps = 0;
    // Counted in turns, so that a pause of this process is not taken for a stall.
    absl::Duration idle;
    for (absl::Time turn = SteadyNow(); CaughtSignal() == 0; waker_.Wait(Worker::kPollInterval)) {
      const absl::Time last_turn = std::exchange(turn, SteadyNow());
      idle += std::min(turn - last_turn, Worker::kPollInterval);
      for (Message& message : worker_.Collect(turn)) {
        if (const internal::LoadTaskState* load_task = PartIn(message.state());
            load_task != nullptr) {
          WL_RETURN_IF_ERROR(FromError(load_task->error()));
          if (std::exchange(steps, load_task->steps()) != load_task->steps())
            idle = absl::ZeroDuration();
        }
        if (message.body_case() == answer) return std::move(message);
      }
      if (idle <= stall_timeout_) continue;
      return absl::DeadlineExceededError(
          absl::StrCat("reading has made no progress for ", absl::FormatDuration(stall_timeout_)));
    }
    return absl::CancelledError("interrupted");
  }

  Worker& worker_;
  const Waker& waker_;
  const internal::LoadRecord& record_;
  const absl::Duration stall_timeout_;
};

}  // namespace

absl::Status EnsurePart(Worker& worker, const Waker& waker, const internal::LoadRecord& record,
                        absl::Duration stall_timeout) {
  return Rejoin(worker, waker, record, stall_timeout).Run();
}

}  // namespace weightlift
