#include "worker/link/link.h"

#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/status.h"
#include "monitor/log_subject.h"
#include "transport/grpc/connection.h"
#include "transport/grpc/frames.h"
#include "weightlift/internal/fleet.grpc.pb.h"

namespace weightlift {
namespace {

// A coordinator that has just started counts on hearing from its workers this soon.
constexpr absl::Duration kRedial = absl::Milliseconds(200);
constexpr absl::Duration kRedialAfterRefusal = absl::Seconds(1);
// A load that a draining worker has finished must be seen ready before the worker is seen gone.
constexpr absl::Duration kLinger = absl::Seconds(3);

using Commands = std::vector<std::shared_ptr<const internal::Command>>;

// One gRPC stream to the coordinator. A thread of its own receives, since gRPC's reads block.
class Connection {
 public:
  Connection(const Endpoint& coordinator, const std::shared_ptr<grpc::Channel>& channel,
             const Waker& waker)
      : call_(NewCall(coordinator)),
        stub_(channel),
        stream_(stub_.Join(call_.get())),
        reader_([this, &waker] { Read(waker); }) {}

  void Send(const internal::WorkerMessage& message) {
    WriteFramed(*stream_, message);  // If it fails, so does the reader.
  }

  // False once the connection has ended. What came before is then void, as it must be: a
  // coordinator that has restarted assumes that no command of its predecessor is still to come.
  bool Receive(Commands& commands) {
    const std::scoped_lock lock(mutex_);
    commands = std::exchange(received_, {});
    return open_;
  }

  absl::Status Close() {
    call_->TryCancel();
    reader_.join();
    return FromGrpc(stream_->Finish());
  }

  // Why it ended, once Receive has said that it has.
  absl::Status Result() {
    reader_.join();
    stream_->WritesDone();
    return FromGrpc(stream_->Finish());
  }

  // Whether the coordinator sent anything. Only after Result.
  bool was_answered() const { return answered_; }

 private:
  void Read(const Waker& waker) {
    for (bool open = true; open; waker.Wake()) {
      auto command = std::make_shared<internal::Command>();
      open = ReadFramed(*stream_, *command);
      const std::scoped_lock lock(mutex_);
      open_ = open;
      answered_ = answered_ || open;
      if (open) received_.push_back(std::move(command));
    }
  }

  std::unique_ptr<grpc::ClientContext> call_;
  internal::Fleet::Stub stub_;
  std::unique_ptr<grpc::ClientReaderWriter<internal::Frame, internal::Frame>> stream_;
  std::mutex mutex_;
  Commands received_;
  bool open_ = true;
  bool answered_ = false;
  std::jthread reader_;  // Last: it uses all of the above.
};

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
      const absl::StatusOr<std::shared_ptr<grpc::Channel>> channel = Dial(options_.coordinator);
      const absl::Status ended = channel.ok() ? Serve(*channel) : channel.status();
      if (draining_) return;
      const bool refused = !absl::IsUnavailable(ended) && !absl::IsCancelled(ended);
      const std::string trouble = absl::StrCat(!refused       ? "cannot reach"
                                               : channel.ok() ? "refused by"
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
  absl::Status Serve(const std::shared_ptr<grpc::Channel>& channel) {
    Connection connection(options_.coordinator, channel, waker_);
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
    return connection.Result();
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
      return worker_.Handle(std::move(command));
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

absl::Status ServeOnce(Worker& worker, const Waker& waker, const Endpoint& coordinator,
                       const std::stop_token& stop, Monitor* monitor) {
  const std::stop_callback on_stop(stop, [&] { waker.Wake(); });
  WL_ASSIGN_OR_RETURN(const std::shared_ptr<grpc::Channel> channel, Dial(coordinator, stop));
  Connection connection(coordinator, channel, waker);
  for (Commands commands; connection.Receive(commands); waker.Wait(Worker::kPollInterval)) {
    if (stop.stop_requested()) {
      connection.Close().IgnoreError();
      return absl::CancelledError("the load was cancelled");
    }
    for (std::shared_ptr<const internal::Command>& command : commands) {
      worker.Handle(std::move(command));
    }
    for (const internal::WorkerMessage& message : worker.Collect(SteadyNow())) {
      connection.Send(message);
      if (monitor != nullptr) monitor->ObserveWorker(message);
    }
  }
  const absl::Status ended = connection.Result();
  return connection.was_answered() ? absl::OkStatus() : ended;
}

}  // namespace weightlift
