#include "coordinator/server/worker_links.h"

#include <algorithm>
#include <deque>
#include <optional>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "coordinator/load/requests.h"
#include "transport/grpc/connection.h"
#include "transport/grpc/frames.h"
#include "transport/grpc/listening_port.h"
#include "weightlift/internal/fleet.grpc.pb.h"

namespace weightlift {
namespace {

// A worker that has not taken this many commands, all about different things, is not reading.
constexpr size_t kMostQueuedCommands = 4096;

// A command as one Frame. Its copies share their bytes.
grpc::ByteBuffer Encode(const internal::Command& command) {
  internal::Frame frame;
  frame.set_data(command.SerializeAsString());
  frame.set_last(true);
  const grpc::Slice bytes(frame.SerializeAsString());
  return {&bytes, 1};
}

}  // namespace

// One connection of a worker. It keeps itself alive until gRPC has finished with it. The owner's
// lock guards all but what is being read.
// NOLINTNEXTLINE(misc-multiple-inheritance): the second base is a mix-in.
class WorkerLinks::Link final : public grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>,
                                public std::enable_shared_from_this<Link> {
 public:
  Link(WorkerLinks& links, grpc::CallbackServerContext& call) : links_(links), call_(call) {}

  void Start(const ListeningPort& port) {
    self_ = shared_from_this();
    port.WhenReady([this, &port] {
      const absl::Status admitted = port.Authenticate(call_);
      const std::scoped_lock lock(links_.mutex_);
      admitted.ok() ? StartRead(&incoming_) : End(admitted);
    });
  }

  const std::string& worker() const { return worker_; }
  uint64_t incarnation() const { return incarnation_; }

  // These two need the lock.
  void Send(const internal::Command& command, const grpc::ByteBuffer& encoded) {
    // A later command of a kind says all that an earlier one did, so none pile up.
    const Subject subject{command.load(), command.action_case(), command.for_peer_transfer()};
    std::erase_if(queue_, [&](const Queued& one) { return one.first == subject; });
    queue_.emplace_back(subject, encoded);
    if (queue_.size() > kMostQueuedCommands) call_.TryCancel();
    if (!writing_.has_value()) WriteNext();
  }

  void Close() {
    if (outcome_.has_value()) return;
    call_.TryCancel();
    End(absl::OkStatus());
  }

  void OnReadDone(bool ok) override {
    std::optional<internal::WorkerMessage> message;
    const bool sound = ok && Parse(message);
    const std::scoped_lock lock(links_.mutex_);
    if (outcome_.has_value()) return;
    if (worker_.empty() && (!sound || message.has_value())) {
      const absl::Status status = Register(std::move(message).value_or(internal::WorkerMessage()));
      if (!status.ok()) return End(status);
    } else if (!sound) {
      return links_.Disconnect(*this);
    } else if (message.has_value()) {
      links_.listener_.OnMessage(worker_, *std::move(message));
    }
    StartRead(&incoming_);
  }

  void OnWriteDone(bool ok) override {
    const std::scoped_lock lock(links_.mutex_);
    writing_.reset();
    if (outcome_.has_value()) return Finish(ToGrpc(*outcome_));
    ok ? WriteNext() : links_.Disconnect(*this);
  }

  void OnDone() override {
    std::shared_ptr<Link> self;
    const std::scoped_lock lock(links_.mutex_);  // Whoever called Finish may still hold it.
    self.swap(self_);
  }

 private:
  using Subject = std::tuple<uint64_t, internal::Command::ActionCase, bool>;
  using Queued = std::pair<Subject, grpc::ByteBuffer>;

  // Sets `message` once its last frame has come. False for what is too large or not a message.
  bool Parse(std::optional<internal::WorkerMessage>& message) {
    internal::Frame frame;
    if (!grpc::SerializationTraits<internal::Frame>::Deserialize(&incoming_, &frame).ok() ||
        !AddFrame(frame, partial_)) {
      return false;
    }
    if (!frame.last()) return true;
    if (message.emplace().ParseFromString(std::exchange(partial_, {}))) return true;
    message.reset();
    return false;
  }

  absl::Status Register(internal::WorkerMessage first) {
    if (!first.has_state()) return absl::InvalidArgumentError("a worker must begin with its state");
    WL_RETURN_IF_ERROR(CheckName("worker id", first.state().id()));
    worker_ = first.state().id();
    incarnation_ = first.state().incarnation();
    WL_RETURN_IF_ERROR(links_.Connect(shared_from_this(), std::move(first)));
    const internal::Command registered;  // The empty command tells the worker so.
    Send(registered, Encode(registered));
    return absl::OkStatus();
  }

  void WriteNext() {
    if (queue_.empty()) return;
    writing_ = std::move(queue_.front().second);
    queue_.pop_front();
    StartWrite(&*writing_);
  }

  void End(const absl::Status& outcome) {
    outcome_ = outcome;
    queue_.clear();
    if (!writing_.has_value()) Finish(ToGrpc(outcome));
  }

  WorkerLinks& links_;
  grpc::CallbackServerContext& call_;
  std::shared_ptr<Link> self_;
  grpc::ByteBuffer incoming_;
  std::string partial_;
  std::string worker_;  // Empty until its first state.
  uint64_t incarnation_ = 0;
  std::deque<Queued> queue_;
  std::optional<grpc::ByteBuffer> writing_;
  std::optional<absl::Status> outcome_;
};

// The gRPC handler of weightlift.internal.Fleet: one stream for each worker.
class WorkerLinks::Service final
    : public internal::Fleet::WithRawCallbackMethod_Join<internal::Fleet::Service> {
 public:
  Service(WorkerLinks& links, const ListeningPort& port) : links_(links), port_(port) {}

  using internal::Fleet::Service::Join;
  Link* Join(grpc::CallbackServerContext* call) override {
    const auto link = std::make_shared<Link>(links_, *call);
    link->Start(port_);
    return link.get();
  }

 private:
  WorkerLinks& links_;
  const ListeningPort& port_;
};

std::unique_ptr<grpc::Service> WorkerLinks::NewService(const ListeningPort& port) {
  return std::make_unique<Service>(*this, port);
}

absl::Status WorkerLinks::Connect(std::shared_ptr<Link> link, internal::WorkerMessage first) {
  const auto held = links_.find(link->worker());
  if (held != links_.end() && held->second->incarnation() != link->incarnation()) {
    return absl::AlreadyExistsError(absl::StrCat("another process is already connected as worker ",
                                                 link->worker(),
                                                 "; give each its own --worker-id"));
  }
  WL_RETURN_IF_ERROR(listener_.OnConnect(std::move(first)));
  if (held != links_.end()) held->second->Close();
  links_[link->worker()].swap(link);
  return absl::OkStatus();
}

void WorkerLinks::Disconnect(Link& link) {
  const std::string worker = link.worker();
  link.Close();
  links_.erase(worker);
  listener_.OnDisconnect(worker);
}

void WorkerLinks::Send(std::span<const Outgoing> commands) {
  std::map<const internal::Command*, grpc::ByteBuffer> encodings;
  for (const Outgoing& out : commands) {
    const auto link = links_.find(out.worker);
    if (link == links_.end()) continue;
    grpc::ByteBuffer& encoded = encodings[out.command.get()];
    if (!encoded.Valid()) encoded = Encode(*out.command);
    link->second->Send(*out.command, encoded);
  }
}

void WorkerLinks::Evict(const std::string& worker) {
  const std::scoped_lock lock(mutex_);
  if (const auto held = links_.find(worker); held != links_.end()) Disconnect(*held->second);
}

void WorkerLinks::CloseAll() {
  const std::scoped_lock lock(mutex_);
  for (const auto& [worker, link] : std::exchange(links_, {})) link->Close();
}

}  // namespace weightlift
