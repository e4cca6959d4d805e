// Just enough HTTP for scrapes and probes.
//
// prometheus-cpp's Exposer can only answer 200, and its library does not export the CivetWeb calls
// with which a handler would write another status. CivetWeb also gives each connection one of a
// few threads, so that as many silent clients would fail a liveness probe.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <string>
#include <string_view>
#include <thread>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/descriptor.h"
#include "base/waker.h"
#include "transport/grpc/endpoint.h"

namespace weightlift {

// An HTTP response.
struct Page {
  std::string_view status = "200 OK";
  std::string_view type = "text/plain; charset=utf-8";
  std::string body;
};

// An HTTP server that answers one GET or HEAD on each connection. Its one thread waits for no
// client, and the oldest connection makes room for a new one.
class PageServer {
 public:
  // Called on the server's thread, with the path less its query. It must not wait.
  using Handler = std::function<Page(std::string_view path)>;

  static constexpr size_t kMaxClients = 64;

  // FAILED_PRECONDITION if the address cannot be had.
  static absl::StatusOr<std::unique_ptr<PageServer>> Start(const NetworkAddress& address,
                                                           Handler handler);

  uint16_t port() const { return port_; }

 private:
  // One connection, with its request and response so far.
  struct Client {
    Descriptor socket;
    absl::Time deadline;
    std::string request;
    std::string response;
    size_t sent = 0;

    bool sending() const { return sent < response.size(); }
  };

  PageServer(Descriptor listener, uint16_t port, Handler handler);

  void Run(const std::stop_token& stop);
  void Accept();
  // False once the client is done with.
  bool Serve(Client& client) const;
  std::string Respond(std::string_view request) const;

  const Descriptor listener_;
  const uint16_t port_;
  const Handler handler_;
  const Waker waker_;
  std::list<Client> clients_;  // The oldest first.
  std::jthread thread_;        // Last: it uses all of the above.
};

}  // namespace weightlift
