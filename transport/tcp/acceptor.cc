#include "transport/tcp/acceptor.h"

#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "transport/tcp/tcp_stream.h"

namespace weightlift {
namespace {

// Callers that have yet to show the token. One more closes the oldest, so none can keep a peer out.
constexpr size_t kMostStrangers = 128;
constexpr absl::Duration kPauseWithoutDescriptors = absl::Milliseconds(50);

}  // namespace

absl::StatusOr<std::unique_ptr<Acceptor>> Acceptor::Start(const NetworkAddress& address,
                                                          Handler handler) {
  absl::StatusOr<Descriptor> socket = ListenOn(address);
  if (!socket.ok()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "cannot listen for peers on ", address.ToString(), ": ", socket.status().message()));
  }
  std::unique_ptr<Acceptor> acceptor(new Acceptor(*std::move(socket), std::move(handler)));
  WL_RETURN_IF_ERROR(
      acceptor->accepting_.Start(std::bind_front(&Acceptor::Run, acceptor.get())).status());
  return acceptor;
}

uint16_t Acceptor::port() const { return PortOf(socket_); }

void Acceptor::Run(const std::stop_token& stop) {
  const std::stop_callback wake(stop, [this] { waker_.Wake(); });
  while (!stop.stop_requested()) {
    Descriptor socket(accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (socket.valid()) {
      Serve(std::move(socket)).IgnoreError();  // The caller finds its connection closed.
    } else if (errno == EAGAIN) {
      std::array<pollfd, 2> watched = {{{socket_.get(), POLLIN}, {waker_.fd(), POLLIN}}};
      poll(watched.data(), watched.size(), -1);
    } else if (errno != ECONNABORTED) {
      waker_.Wait(kPauseWithoutDescriptors);
    }
  }
}

absl::Status Acceptor::Serve(Descriptor socket) {
  std::erase_if(strangers_, [](const Stranger& stranger) {
    const auto admitted = stranger.admitted.lock();
    return admitted == nullptr || *admitted;
  });
  if (strangers_.size() >= kMostStrangers) {
    strangers_.front().stop.request_stop();
    strangers_.pop_front();
  }
  const auto admitted = std::make_shared<std::atomic<bool>>();
  auto serve = [this, admitted, socket = std::move(socket)](const std::stop_token& end) mutable {
    handler_(std::move(socket), *admitted, end);
  };
  WL_ASSIGN_OR_RETURN(std::stop_source stop, connections_.Start(std::move(serve)));
  strangers_.push_back({admitted, std::move(stop)});
  return absl::OkStatus();
}

}  // namespace weightlift
