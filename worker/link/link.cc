#include "worker/link/link.h"

#include <memory>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "monitor/log_subject.h"
#include "worker/link/coordinator_stream.h"

namespace weightlift {
namespace {

// A coordinator that has just started counts on hearing from its workers this soon.
constexpr absl::Duration kRedial = absl::Milliseconds(200);
constexpr absl::Duration kRedialAfterRefusal = absl::Seconds(1);
// A load that a draining worker has finished must be seen ready before the worker is seen gone.
constexpr absl::Duration kLinger = absl::Seconds(3);

// The main loop of a worker service: it dials, serves the coordinator, redials and drains.
class Link {
 public:
  Link(Worker& worker, const Waker& waker, const LinkOptions& options)
      : worker_(worker), waker_(waker), options_(options) {}

  ~Link() {
    NoteStanding("stopped");
    NoteTurn(absl::InfiniteFuture());
  }

  void Run() {
    const LogSubject subject({.worker = options_.worker_id});
    Collect();  // So that there are metrics while the first dial lasts.
    while (!options_.should_stop()) {
      NoteTurn(absl::InfiniteFuture());
      const auto stream = CoordinatorStream::Open(options_.coordinator, waker_);
      const absl::Status ended = stream.ok() ? Serve(**stream) : stream.status();
      if (draining_) return;
      const bool refused = !absl::IsUnavailable(ended) && !absl::IsCancelled(ended);
      const std::string trouble = absl::StrCat(!refused      ? "cannot reach"
                                               : stream.ok() ? "refused by"
                                                             : "does not trust",
                                               " the coordinator");
      NoteStanding(trouble);
      if (std::exchange(logged_, ended.code()) != ended.code()) {
        options_.log(absl::StrCat(trouble, " at ", options_.coordinator.address.ToString(), " (",
                                  ended.message(), "); trying again"));
      }
      const absl::Time redial = SteadyNow() + (refused ? kRedialAfterRefusal : kRedial);
      while (SteadyNow() < redial && !options_.should_stop()) {
        Collect();  // Nobody gets the messages, but this clears away what has been freed.
        waker_.Wait(redial - SteadyNow());
      }
    }
  }

 private:
  absl::Status Serve(CoordinatorStream& connection) {
    worker_.Reconnected();
    for (Commands commands; connection.Receive(commands); waker_.Wait(Worker::kPollInterval)) {
      for (std::shared_ptr<const internal::Command>& command : commands) Handle(std::move(command));
      const bool drained = IsDrained();
      const std::vector<internal::WorkerMessage> messages = Collect();
      NoteTurn(absl::InfiniteFuture());
      for (const internal::WorkerMessage& message : messages) connection.Send(message);
      if (drained) return connection.Close();
      NoteTurn(SteadyNow());
    }
    return connection.Close();
  }

  std::vector<internal::WorkerMessage> Collect() {
    NoteTurn(SteadyNow());
    std::vector<internal::WorkerMessage> messages = worker_.Collect(SteadyNow());
    if (options_.monitor == nullptr) return messages;
    for (const internal::WorkerMessage& message : messages)
      options_.monitor->ObserveWorker(message);
    return messages;
  }

  // Dialling and sending are exempt from the liveness probe: a coordinator that hangs must not get
  // this worker restarted.
  void NoteTurn(absl::Time when) const {
    if (options_.monitor != nullptr) options_.monitor->NoteTurn(MonitorRole::kWorker, when);
  }

  // `trouble` is empty while it is registered.
  void NoteStanding(std::string_view trouble) const {
    if (options_.monitor == nullptr) return;
    options_.monitor->ObserveConnection(trouble.empty());
    options_.monitor->SetReadiness(MonitorRole::kWorker,
                                   std::string(draining_ ? "draining" : trouble));
  }

  void Handle(std::shared_ptr<const internal::Command> command) {
    if (command->action_case() != internal::Command::ACTION_NOT_SET) {
      return worker_.Handle(std::move(command), options_.io);
    }
    logged_ = absl::StatusCode::kOk;
    NoteStanding("");
    options_.log(absl::StrCat("worker ", options_.worker_id, " registered with ",
                              options_.coordinator.address.ToString()));
  }

  bool IsDrained() {
    if (!options_.should_stop()) return false;
    if (!std::exchange(draining_, true)) {
      worker_.Drain();
      if (options_.monitor != nullptr) {
        options_.monitor->SetReadiness(MonitorRole::kWorker, "draining");
      }
      options_.log("draining: finishing the running loads");
    }
    if (worker_.IsBusy()) busy_at_ = SteadyNow();
    return SteadyNow() - busy_at_ > kLinger;
  }

  Worker& worker_;
  const Waker& waker_;
  const LinkOptions& options_;
  absl::StatusCode logged_ = absl::StatusCode::kOk;
  bool draining_ = false;
  absl::Time busy_at_ = absl::InfinitePast();
};

}  // namespace

void ServeCoordinator(Worker& worker, const Waker& waker, const LinkOptions& options) {
  Link(worker, waker, options).Run();
}

}  // namespace weightlift
