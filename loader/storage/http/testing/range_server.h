// An HTTP server on loopback for tests of the engine's threads. Scenarios use nginx and MinIO.
#pragma once

#include <arpa/inet.h>
#include <sys/socket.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "base/descriptor.h"
#include "re2/re2.h"

namespace weightlift {

// A server of the ranges of one file, with a connection and a thread for each request.
class RangeServer {
 public:
  // Called for each range with half of it sent. It may wait. False cuts the connection.
  using Midway = std::function<bool(uint64_t begin, uint64_t end)>;
  // Called before a range is served. It may wait. True redirects it to a link for that range only.
  using Detour = std::function<bool(uint64_t begin, uint64_t end)>;

  RangeServer(std::string_view contents, Midway midway, Detour detour = nullptr)
      : contents_(contents), midway_(std::move(midway)), detour_(std::move(detour)) {
    auto* name = reinterpret_cast<sockaddr*>(&bound_);
    socklen_t size = sizeof bound_;
    CHECK(bind(listener_.get(), name, size) == 0 && listen(listener_.get(), SOMAXCONN) == 0 &&
          getsockname(listener_.get(), name, &size) == 0);
    acceptor_ = std::jthread([this] {
      std::vector<std::jthread> responders;
      for (int fd = 0; (fd = accept(listener_.get(), nullptr, nullptr)) >= 0;) {
        responders.emplace_back([this, fd] { Respond(Descriptor(fd)); });
      }
    });
  }
  ~RangeServer() { shutdown(listener_.get(), SHUT_RDWR); }

  std::string address() const {
    return absl::StrCat("http://127.0.0.1:", ntohs(bound_.sin_port), "/data");
  }

  // Requests to a link for another range than its own.
  int misused_links() const { return misused_links_; }

 private:
  void Respond(const Descriptor& client) const {
    std::string request;
    while (!request.ends_with("\r\n\r\n")) {
      std::array<char, 1024> bytes{};
      const ssize_t got = read(client.get(), bytes.data(), bytes.size());
      if (got <= 0) return;
      request.append(bytes.data(), got);
    }
    uint64_t first = 0;
    uint64_t last = 0;
    CHECK(RE2::PartialMatch(request, RE2(R"(Range: bytes=(\d+)-(\d+))"), &first, &last)) << request;
    const std::string_view body = contents_.substr(first, last + 1 - first);
    const auto say = [&](std::string_view text) {
      send(client.get(), text.data(), text.size(), MSG_NOSIGNAL);
    };
    const std::string link = absl::StrCat("/data?range=", first, "-", last);
    if (request.starts_with("GET /data?")) {
      if (!request.starts_with(absl::StrCat("GET ", link, " "))) ++misused_links_;
    } else if (detour_ != nullptr && detour_(first, last + 1)) {
      return say(absl::StrCat("HTTP/1.1 302 Found\r\nConnection: close\r\nLocation: ", link,
                              "\r\nContent-Length: 0\r\n\r\n"));
    }
    say(absl::StrCat("HTTP/1.1 206 Partial Content\r\nConnection: close\r\nETag: \"1\"\r\n",
                     "Content-Range: bytes ", first, "-", last, "/", contents_.size(),
                     "\r\nContent-Length: ", body.size(), "\r\n\r\n"));
    say(body.substr(0, body.size() / 2));
    if (midway_(first, last + 1)) say(body.substr(body.size() / 2));
  }

  const std::string_view contents_;
  const Midway midway_;
  const Detour detour_;
  mutable std::atomic<int> misused_links_ = 0;
  const Descriptor listener_{socket(AF_INET, SOCK_STREAM, 0)};
  sockaddr_in bound_{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  std::jthread acceptor_;
};

}  // namespace weightlift
