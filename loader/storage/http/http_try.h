// One request and its response, with no retry or redirect.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "loader/storage/http/http.h"
#include "loader/storage/http/zone.h"

namespace weightlift {

// Ends one thread's wait. A ring that comes first is kept. Unlike a Waker it takes no descriptor.
class HttpNotification {
 public:
  void Ring() {
    {
      const std::scoped_lock lock(mutex_);
      rung_ = true;
    }
    changed_.notify_one();
  }

  void Wait(absl::Duration timeout) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, absl::ToChronoNanoseconds(timeout), [&] { return rung_; });
    rung_ = false;
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool rung_ = false;
};

// Takes the body of a 2xx response, on a thread of the pool. An error ends the try for good.
class BodySink {
 public:
  virtual ~BodySink() = default;
  virtual absl::Status Begin(const HttpResponse& head) = 0;
  virtual absl::Status Write(std::string_view bytes) = 0;
};

// What the environment says of proxies and authorities. The pool's threads never read it
// themselves, as the program may be changing it.
struct HttpSettings {
  // As it is now, since a Python program may set a proxy between two loads.
  static HttpSettings FromEnvironment();

  std::string http_proxy;
  std::string https_proxy;
  std::string no_proxy;
  // At most one of the two.
  std::string ca_file;
  std::string ca_folder;
};

enum class HttpFault : uint8_t {
  kNone,
  kBroken,       // A reset, a stall or a short body.
  kUnreachable,  // Its server has never answered this process.
  kLasting,      // Another try would end the same way.
};

// Where a try may connect.
struct ConnectLimit {
  Zone innermost = Zone::kLinkLocal;
  bool through_proxy = true;
};

struct Redirect {
  // Empty for no redirect, which is the request's own address.
  std::string url;
  ConnectLimit limit;
};

struct HttpTry {
  HttpRequest request;
  // Of `request.url`, which is valid.
  std::string origin;
  ConnectLimit limit;
  std::shared_ptr<const HttpSettings> settings;
  // If null, all bodies go into `response`.
  std::unique_ptr<BodySink> sink;
  // Rings when it is finished.
  std::shared_ptr<HttpNotification> notification;

  // The pool's, until `finished`.
  bool origin_has_answered = false;
  // Of the server, once connected. Empty behind a proxy.
  std::optional<Zone> zone;
  HttpResponse response;
  HttpFault fault = HttpFault::kNone;
  absl::Status error;
  absl::Time ended;

  // When it got a connection, once `running`.
  absl::Time started;
  std::atomic<bool> running = false;
  std::atomic<bool> finished = false;
  std::atomic<bool> cancelled = false;
};

}  // namespace weightlift
