#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <stop_token>

#include "absl/status/statusor.h"
#include "base/descriptor.h"
#include "base/waker.h"
#include "transport/grpc/endpoint.h"
#include "transport/tcp/thread_group.h"

namespace weightlift {

// A listening socket, with a thread for each connection. Destruction stops and joins them all.
class Acceptor {
 public:
  // Sets `admitted` once the caller has shown its token. Until then it may be stopped, to make room
  // for newer callers.
  using Handler = std::function<void(Descriptor socket, std::atomic<bool>& admitted,
                                     const std::stop_token& stop)>;

  static absl::StatusOr<std::unique_ptr<Acceptor>> Start(const NetworkAddress& address,
                                                         Handler handler);

  uint16_t port() const;

 private:
  // A connection that may not have shown the token yet.
  struct Stranger {
    std::weak_ptr<std::atomic<bool>> admitted;
    std::stop_source stop;
  };

  Acceptor(Descriptor socket, Handler handler)
      : socket_(std::move(socket)), handler_(std::move(handler)) {}

  void Run(const std::stop_token& stop);
  absl::Status Serve(Descriptor socket);

  const Descriptor socket_;
  const Handler handler_;
  const Waker waker_;
  std::deque<Stranger> strangers_;  // Oldest first.
  ThreadGroup connections_;
  ThreadGroup accepting_;  // Last: it uses all of the above.
};

}  // namespace weightlift
