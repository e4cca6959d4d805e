#include "transport/shm/shm_socket.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cerrno>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace weightlift {
namespace {

constexpr int kSocketFlags = SOCK_CLOEXEC | SOCK_NONBLOCK;

absl::Status SocketError(std::string_view call) {
  const int error = errno;
  return {error == ECONNREFUSED ? absl::StatusCode::kNotFound : absl::StatusCode::kUnavailable,
          absl::StrCat(call, ": ", ErrnoText(error))};
}

absl::StatusOr<Descriptor> OpenSocket(std::string_view name, std::string_view doing,
                                      int (*attach)(int, const sockaddr*, socklen_t)) {
  Descriptor result(socket(AF_UNIX, SOCK_SEQPACKET | kSocketFlags, 0));
  if (!result.valid()) return SocketError("socket");
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t length =
      absl::StrCat("weightlift-", name).copy(&address.sun_path[1], sizeof(address.sun_path) - 1);
  if (attach(result.get(), reinterpret_cast<const sockaddr*>(&address),
             offsetof(sockaddr_un, sun_path) + 1 + length) != 0) {
    return SocketError(doing);
  }
  return result;
}

bool IsOwnUser(const Descriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

}  // namespace

absl::StatusOr<Descriptor> ListenForLocalPeers(std::string_view name) {
  WL_ASSIGN_OR_RETURN(Descriptor socket, OpenSocket(name, "bind", bind));
  if (listen(socket.get(), SOMAXCONN) != 0) return SocketError("listen");
  return socket;
}

absl::StatusOr<Descriptor> ConnectToLocalPeer(std::string_view name) {
  WL_ASSIGN_OR_RETURN(Descriptor socket, OpenSocket(name, "connect", connect));
  if (!IsOwnUser(socket)) return absl::PermissionDeniedError("the peer's socket is another user's");
  return socket;
}

void ShmSocket::Post(const ShmPacket& packet) {
  {
    const std::scoped_lock lock(mutex_);
    outbox_.push_back(packet);
  }
  if (Flush()) loop_->Wake();
}

bool ShmSocket::Flush() {
  const std::scoped_lock lock(mutex_);
  for (; !outbox_.empty(); outbox_.pop_front()) {
    if (send(fd(), &outbox_.front(), sizeof(ShmPacket), MSG_NOSIGNAL) >= 0) continue;
    if (errno != EPIPE && errno != ECONNRESET) return true;
  }
  return false;
}

ShmSocket::Heard ShmSocket::Receive(ShmPacket& packet) const {
  const ssize_t size = recv(fd(), &packet, sizeof(packet), MSG_TRUNC);
  if (size > 0) return size == sizeof(packet) ? Heard::kPacket : Heard::kNonsense;
  // A reset is reported once, ahead of what the peer had still sent.
  return size < 0 && (errno == EAGAIN || errno == ECONNRESET) ? Heard::kNothing : Heard::kEnd;
}

ShmLoop::ShmLoop(Descriptor listener, Greeter greet)
    : listener_(std::move(listener)),
      greet_(std::move(greet)),
      thread_([this](const std::stop_token& stop) { Run(stop); }) {}

ShmLoop::~ShmLoop() {
  thread_.request_stop();
  waker_->Wake();
}

void ShmLoop::Add(std::shared_ptr<ShmSocket> socket) {
  const std::scoped_lock lock(mutex_);
  added_.push_back(std::move(socket));
  waker_->Wake();
}

bool ShmLoop::Accept() {
  Descriptor socket(accept4(listener_.get(), nullptr, nullptr, kSocketFlags));
  if (!socket.valid()) return errno == EAGAIN;
  if (IsOwnUser(socket)) Add(greet_(std::move(socket), waker_));
  return true;
}

void ShmLoop::Run(const std::stop_token& stop) {
  std::vector<std::shared_ptr<ShmSocket>> sockets;
  std::vector<pollfd> watched;
  for (bool accepting = true; !stop.stop_requested();) {
    {
      const std::scoped_lock lock(mutex_);
      sockets.insert(sockets.end(), added_.begin(), added_.end());
      added_.clear();
    }
    watched = {{.fd = waker_->fd(), .events = POLLIN},
               {.fd = accepting ? listener_.get() : -1, .events = POLLIN}};
    for (const std::shared_ptr<ShmSocket>& socket : sockets) {
      pollfd& entry = watched.emplace_back(socket->fd(), POLLIN);
      if (socket->Flush()) entry.events |= POLLOUT;
    }
    if (poll(watched.data(), watched.size(), accepting ? -1 : 100) < 0) continue;
    if (watched[0].revents != 0) waker_->Wait(absl::ZeroDuration());
    accepting = watched[1].revents == 0 || Accept();
    for (size_t i = 0; i < sockets.size(); ++i) {
      if ((watched[i + 2].revents & ~POLLOUT) != 0 && !sockets[i]->OnReadable()) sockets[i].reset();
    }
    std::erase(sockets, nullptr);
  }
}

}  // namespace weightlift
