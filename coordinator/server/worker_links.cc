#include "coordinator/server/worker_links.h"

#include <pthread.h>

#include <algorithm>
#include <system_error>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "coordinator/load/requests.h"
#include "transport/grpc/connection.h"
#include "transport/grpc/frames.h"
#include "transport/grpc/listening_port.h"
#include "weightlift/internal/fleet.grpc.pb.h"

namespace weightlift {

// The gRPC handler of weightlift.internal.Fleet: one stream for each worker.
class WorkerLinks::Service final : public internal::Fleet::Service {
 public:
  using Stream = grpc::ServerReaderWriter<internal::Frame, internal::Frame>;

  Service(WorkerLinks& links, const ListeningPort& port) : links_(links), port_(port) {}

  grpc::Status Join(grpc::ServerContext* call, Stream* stream) override {
    return ToGrpc(Serve(*call, *stream));
  }

 private:
  absl::Status Serve(grpc::ServerContext& call, Stream& stream) {
    WL_RETURN_IF_ERROR(port_.Authenticate(call));
    internal::WorkerMessage message;
    if (!ReadFramed(stream, message) || !message.has_state()) {
      return absl::InvalidArgumentError("a worker must begin with its state");
    }
    WL_ASSIGN_OR_RETURN(const std::shared_ptr<Link> link, links_.Connect(message));
    std::jthread writer;
    try {
      writer = std::jthread([&] {
        pthread_setname_np(pthread_self(), "commands");
        // The empty command tells the worker that it is registered.
        auto command = std::make_shared<const std::string>();
        while (command != nullptr && WriteFramed(stream, *command))
          command = links_.NextCommand(*link);
        call.TryCancel();
      });
    } catch (const std::system_error&) {
      links_.Close(*link);
      return absl::ResourceExhaustedError("the coordinator cannot start another thread");
    }
    while (ReadFramed(stream, message)) links_.Receive(*link, std::exchange(message, {}));
    links_.Close(*link);
    call.TryCancel();
    return absl::OkStatus();
  }

  WorkerLinks& links_;
  const ListeningPort& port_;
};

std::unique_ptr<grpc::Service> WorkerLinks::NewService(const ListeningPort& port) {
  return std::make_unique<Service>(*this, port);
}

absl::StatusOr<std::shared_ptr<WorkerLinks::Link>> WorkerLinks::Connect(
    internal::WorkerMessage first) {
  WL_RETURN_IF_ERROR(CheckName("worker id", first.state().id()));
  auto link = std::make_shared<Link>(first.state().id(), first.state().incarnation());
  const std::scoped_lock lock(mutex_);
  const auto held = links_.find(link->worker);
  if (held != links_.end() && held->second->incarnation != link->incarnation) {
    return absl::AlreadyExistsError(absl::StrCat("another process is already connected as worker ",
                                                 link->worker, "; give each its own --worker-id"));
  }
  WL_RETURN_IF_ERROR(listener_.OnConnect(std::move(first)));
  if (held != links_.end()) held->second->Close();
  return links_[link->worker] = link;
}

void WorkerLinks::Receive(const Link& link, internal::WorkerMessage message) {
  const std::scoped_lock lock(mutex_);
  if (!link.closed) listener_.OnMessage(link.worker, std::move(message));
}

void WorkerLinks::Send(std::span<const Outgoing> commands) {
  std::map<const internal::Command*, std::shared_ptr<const std::string>> encodings;
  for (const Outgoing& out : commands) {
    const auto link = links_.find(out.worker);
    if (link == links_.end()) continue;
    std::deque<Dispatch>& queue = link->second->commands;
    // Repeats do not pile up behind a worker that has stopped reading.
    if (std::ranges::find(queue, out.command, &Dispatch::command) != queue.end()) continue;
    std::shared_ptr<const std::string>& encoded = encodings[out.command.get()];
    if (encoded == nullptr) {
      encoded = std::make_shared<const std::string>(out.command->SerializeAsString());
    }
    queue.push_back({out.command, encoded});
    link->second->changed.notify_all();
  }
}

void WorkerLinks::Close(Link& link) {
  const std::scoped_lock lock(mutex_);
  if (link.closed) return;
  link.Close();
  links_.erase(link.worker);
  listener_.OnDisconnect(link.worker);
}

std::shared_ptr<const std::string> WorkerLinks::NextCommand(Link& link) {
  std::unique_lock lock(mutex_);
  link.changed.wait(lock, [&] { return link.closed || !link.commands.empty(); });
  if (link.closed) return nullptr;
  std::shared_ptr<const std::string> command = std::move(link.commands.front().encoded);
  link.commands.pop_front();
  return command;
}

void WorkerLinks::Evict(const std::string& worker) {
  std::unique_lock lock(mutex_);
  const auto held = links_.find(worker);
  if (held == links_.end()) return;
  const std::shared_ptr<Link> link = held->second;
  lock.unlock();
  Close(*link);
}

void WorkerLinks::CloseAll() {
  const std::scoped_lock lock(mutex_);
  for (const auto& [worker, link] : std::exchange(links_, {})) link->Close();
}

}  // namespace weightlift
