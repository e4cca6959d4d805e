#include "monitor/page_server.h"

#include <netdb.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/clock.h"
#include "base/status.h"

namespace weightlift {
namespace {

constexpr size_t kMaxRequestBytes = 16 << 10;
constexpr absl::Duration kClientTimeout = absl::Seconds(30);
constexpr int kSweepMilliseconds = 1000;

bool MayTryAgain() { return errno == EAGAIN || errno == EINTR; }

bool HasAllHeaders(std::string_view request) {
  return absl::StrContains(request, "\n\r\n") || absl::StrContains(request, "\n\n");
}

}  // namespace

absl::StatusOr<std::unique_ptr<PageServer>> PageServer::Start(const NetworkAddress& address,
                                                              Handler handler) {
  const auto refuse = [&](std::string_view why) {
    return absl::FailedPreconditionError(
        absl::StrCat("cannot listen on ", address.ToString(), ": ", why));
  };
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error =
          getaddrinfo(address.host.c_str(), absl::StrCat(address.port).c_str(), &hints, &found);
      error != 0) {
    return refuse(gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);
  // For a name with both kinds of address, prefers IPv4, which containers always have.
  const addrinfo* chosen = found;
  while (chosen != nullptr && chosen->ai_family != AF_INET) chosen = chosen->ai_next;
  if (chosen == nullptr) chosen = found;

  Descriptor listener(socket(chosen->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  const int on = 1;
  sockaddr_in6 bound{};  // Both families have their port in one place.
  socklen_t size = sizeof bound;
  if (!listener.valid() ||
      setsockopt(listener.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
      bind(listener.get(), chosen->ai_addr, chosen->ai_addrlen) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0 ||
      getsockname(listener.get(), reinterpret_cast<sockaddr*>(&bound), &size) != 0) {
    return refuse(ErrnoText(errno));
  }
  return std::unique_ptr<PageServer>(
      new PageServer(std::move(listener), ntohs(bound.sin6_port), std::move(handler)));
}

PageServer::PageServer(Descriptor listener, uint16_t port, Handler handler)
    : listener_(std::move(listener)),
      port_(port),
      handler_(std::move(handler)),
      thread_([this](const std::stop_token& stop) { Run(stop); }) {}

void PageServer::Run(const std::stop_token& stop) {
  const std::stop_callback on_stop(stop, [this] { waker_.Wake(); });
  while (!stop.stop_requested()) {
    std::vector<pollfd> watched = {{.fd = listener_.get(), .events = POLLIN},
                                   {.fd = waker_.fd(), .events = POLLIN}};
    for (const Client& client : clients_) {
      watched.push_back({.fd = client.socket.get(), .events = POLLIN});
      if (client.sending()) watched.back().events = POLLOUT;
    }
    poll(watched.data(), watched.size(), clients_.empty() ? -1 : kSweepMilliseconds);
    const absl::Time now = SteadyNow();
    auto event = watched.begin() + 2;
    for (auto client = clients_.begin(); client != clients_.end(); ++event) {
      const bool keep = now < client->deadline && (event->revents == 0 || Serve(*client));
      client = keep ? std::next(client) : clients_.erase(client);
    }
    if (watched.front().revents != 0) Accept();
  }
}

void PageServer::Accept() {
  Descriptor socket(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (socket.valid()) {
    if (clients_.size() == kMaxClients) clients_.pop_front();
    clients_.push_back({.socket = std::move(socket), .deadline = SteadyNow() + kClientTimeout});
  } else if (!MayTryAgain() && errno != ECONNABORTED) {
    // Out of descriptors or memory. The listener stays readable, so this must not spin.
    clients_.empty() ? absl::SleepFor(absl::Milliseconds(50)) : clients_.pop_front();
  }
}

bool PageServer::Serve(Client& client) const {
  const int fd = client.socket.get();
  if (client.sending()) {
    const std::string_view rest = std::string_view(client.response).substr(client.sent);
    const ssize_t sent = send(fd, rest.data(), rest.size(), MSG_NOSIGNAL);
    if (sent < 0) return MayTryAgain();
    client.sent += sent;
    // The client closes first: closing over bytes that are unread would reset the connection.
    return client.sending() || shutdown(fd, SHUT_WR) == 0;
  }
  std::array<char, 4096> bytes{};
  const ssize_t got = recv(fd, bytes.data(), bytes.size(), 0);
  if (got <= 0) return got < 0 && MayTryAgain();
  if (!client.response.empty()) return true;
  client.request.append(bytes.data(), got);
  if (HasAllHeaders(client.request) || client.request.size() > kMaxRequestBytes) {
    client.response = Respond(client.request);
  }
  return true;
}

std::string PageServer::Respond(std::string_view request) const {
  const std::vector<std::string_view> words =
      absl::StrSplit(request.substr(0, request.find('\n')), ' ');
  Page page;
  if (request.size() > kMaxRequestBytes) {
    page = {.status = "431 Request Header Fields Too Large", .body = "the request is too long\n"};
  } else if (words.size() != 3 || !words[2].starts_with("HTTP/1.")) {
    page = {.status = "400 Bad Request", .body = "this port speaks plain HTTP/1.1\n"};
  } else if (words[0] != "GET" && words[0] != "HEAD") {
    page = {.status = "405 Method Not Allowed", .body = "use GET or HEAD\n"};
  } else {
    page = handler_(words[1].substr(0, words[1].find('?')));
  }
  return absl::StrCat("HTTP/1.1 ", page.status, "\r\nContent-Type: ", page.type,
                      "\r\nContent-Length: ", page.body.size(),
                      "\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n",
                      words[0] == "HEAD" ? "" : page.body);
}

}  // namespace weightlift
