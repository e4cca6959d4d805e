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

// An auto-reset event that ends one thread's wait. A Ring that comes before the wait stays pending.
// Unlike a Waker it takes no descriptor.
class HttpNotification {
 public:
  void Notify() {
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

// The receiver of a 2xx response's body, called on a thread of the pool. An error ends the try for
// good.
class BodySink {
 public:
  virtual ~BodySink() = default;
  virtual absl::Status Begin(const HttpResponse& head) = 0;
  virtual absl::Status Write(std::string_view bytes) = 0;
};

// The proxies and certificate authorities that the environment names. The pool's threads never read
// the environment themselves, as the program may be changing it.
struct HttpSettings {
  // Reads the environment anew, since a Python program may set a proxy between two loads.
  static HttpSettings FromEnvironment();

  std::string http_proxy;
  std::string https_proxy;
  std::string no_proxy;
  // At most one of these two is set.
  std::string ca_file;
  std::string ca_folder;
};

// How a try failed, which decides whether it is retried.
enum class HttpFault : uint8_t {
  kNone,
  kBroken,       // A reset, a stall or a short body.
  kUnreachable,  // Its server has never answered this process.
  kPermanent,    // Another try would end the same way.
};

// A limit on where a try may connect: the most trusted Zone, and whether through a proxy.
struct ConnectLimit {
  Zone innermost = Zone::kLinkLocal;
  bool through_proxy = true;
};

// The target of a redirect, and the limit on connecting to it.
struct Redirect {
  // Empty for no redirect, which is the request's own address.
  std::string url;
  ConnectLimit limit;
};

// One attempt at a request, and its outcome. Shared by its caller and the pool.
struct HttpTry {
  HttpRequest request;
  // The origin of `request.url`, which is valid.
  std::string origin;
  ConnectLimit limit;
  std::shared_ptr<const HttpSettings> settings;
  // If null, all bodies go into `response`.
  std::unique_ptr<BodySink> sink;
  // Notified when the try has finished.
  std::shared_ptr<HttpNotification> notification;

  // The fields from here on belong to the pool until `finished`.
  bool origin_has_answered = false;
  // The server's zone, once connected. Empty behind a proxy.
  std::optional<Zone> zone;
  HttpResponse response;
  HttpFault fault = HttpFault::kNone;
  absl::Status error;
  absl::Time ended;

  // When the try got a connection, once `running`.
  absl::Time started;
  std::atomic<bool> running = false;
  std::atomic<bool> finished = false;
  std::atomic<bool> cancelled = false;
};

}  // namespace weightlift
