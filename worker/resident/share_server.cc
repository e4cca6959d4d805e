#include "worker/resident/share_server.h"

#include <fcntl.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <list>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/no_thread.h"
#include "base/status.h"
#include "base/text.h"
#include "worker/resident/connection.h"
#include "worker/resident/listener.h"
#include "worker/worker.h"

namespace weightlift {
namespace {

// Connections that have yet to say what they want must leave descriptors for loads.
constexpr int kMaxSilent = 256;
constexpr absl::Duration kPause = absl::Milliseconds(50);

Descriptor OpenSpare() { return Descriptor(open("/", O_PATH | O_CLOEXEC)); }

// The ShareServer: one thread that polls the listener and all connections.
class Server final : public ShareServer {
 public:
  Server(std::shared_ptr<const Catalog> catalog, std::unique_ptr<Listener> listener,
         SocketOptions options)
      : catalog_(std::move(catalog)),
        options_(std::move(options)),
        listener_(std::move(listener)),
        thread_([this](const std::stop_token& stop) { Serve(stop); }) {}

 private:
  void Serve(const std::stop_token& stop) {
    const std::stop_callback wake(stop, [this] { waker_.Wake(); });
    while (!stop.stop_requested()) {
      const std::vector<pollfd> polled = Poll();
      waker_.Wait(absl::ZeroDuration());
      const absl::Time now = SteadyNow();
      auto connection = connections_.begin();
      for (size_t i = 2; i < polled.size(); ++i) {
        const bool keep = connection->Advance(polled[i].revents, now);
        connection = keep ? std::next(connection) : connections_.erase(connection);
      }
      // Accepts one connection a round, so that each has been read from before it can be taken for
      // silent.
      if (polled[1].revents != 0) Accept();
    }
  }

  // The waker, the listener, and then each connection.
  std::vector<pollfd> Poll() const {
    const absl::Time now = SteadyNow();
    const bool paused = now < paused_until_;
    absl::Time until = paused ? paused_until_ : now + absl::Hours(1);
    std::vector<pollfd> polled = {{.fd = waker_.fd(), .events = POLLIN},
                                  {.fd = paused ? -1 : listener_->fd(), .events = POLLIN}};
    for (const Connection& connection : connections_) {
      polled.push_back(connection.interest());
      until = std::min(until, connection.deadline());
    }
    const timespec wait = absl::ToTimespec(std::max(until - now, absl::ZeroDuration()));
    if (ppoll(polled.data(), polled.size(), &wait, nullptr) < 0 && errno != EINTR) {
      absl::SleepFor(kPause);
    }
    return polled;
  }

  void Accept() {
    if (!spare_.valid()) spare_ = OpenSpare();
    Descriptor socket = Next();
    if (!socket.valid()) {
      if (errno != EAGAIN && errno != EINTR && errno != ECONNABORTED) RelieveShortage();
      return;
    }
    const bool full = connections_.size() >= options_.max_connections;
    if ((full || std::ranges::count_if(connections_, &Connection::awaits_request) >= kMaxSilent) &&
        !EvictSilent()) {
      return Refuse(std::move(socket),
                    absl::StrCat("the worker already has ",
                                 Count(connections_.size(), "connection"), ", which is its limit"));
    }
    connections_.emplace_back(std::move(socket), *catalog_, options_.timeout, waker_);
  }

  Descriptor Next() const {
    return Descriptor(accept4(listener_->fd(), nullptr, nullptr, SOCK_CLOEXEC));
  }

  // A connection that cannot be accepted keeps the listener readable.
  void RelieveShortage() {
    if (EvictSilent()) return;
    spare_ = Descriptor();
    if (Descriptor socket = Next(); socket.valid()) {
      Refuse(std::move(socket), "the worker has too many open files; raise its `ulimit -n`");
    } else {
      paused_until_ = SteadyNow() + kPause;
    }
    spare_ = OpenSpare();
  }

  // The oldest silent connection makes room, so that no number of them can keep a program out.
  bool EvictSilent() {
    const auto oldest = std::ranges::find_if(connections_, &Connection::awaits_request);
    if (oldest == connections_.end()) return false;
    oldest->Refuse(absl::DeadlineExceededError("the request did not arrive while there was room"));
    connections_.erase(oldest);
    return true;
  }

  void Refuse(Descriptor socket, const std::string& why) const {
    Connection(std::move(socket), *catalog_, absl::ZeroDuration(), waker_)
        .Refuse(absl::ResourceExhaustedError(why));
  }

  const std::shared_ptr<const Catalog> catalog_;
  const SocketOptions options_;
  const Waker waker_;
  std::list<Connection> connections_;  // Oldest first.
  const std::unique_ptr<Listener> listener_;
  // A descriptor to give up, in order to tell a program that there are no descriptors left.
  Descriptor spare_ = OpenSpare();
  absl::Time paused_until_ = absl::InfinitePast();
  std::jthread thread_;  // Last: it uses all of the above.
};

}  // namespace

absl::StatusOr<std::unique_ptr<ShareServer>> ShareServer::Start(Worker& worker,
                                                                const SocketOptions& options) {
  WL_ASSIGN_OR_RETURN(auto listener, Listener::Open(options.path, options.group));
  try {
    return std::make_unique<Server>(worker.catalog(), std::move(listener), options);
  } catch (const std::system_error& error) {
    return NoThread(error);
  }
}

}  // namespace weightlift
