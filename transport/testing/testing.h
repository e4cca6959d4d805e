// A port that keeps what happens to it, for tests.
#pragma once

#include <array>
#include <bit>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "base/clock.h"
#include "base/testing.h"
#include "base/units.h"
#include "base/waker.h"
#include "transport/transport.h"

namespace weightlift {

// A Port that records its arrivals and the results of its sends. Message `id` has the first `bytes`
// of a pattern that starts `id` bytes into the port's memory.
class RecordingPort {
 public:
  // Called to wait, for a transport that makes progress only on this thread, as MPI does.
  using Idle = std::function<void(const Waker&)>;

  RecordingPort(Transport& transport, PortOptions options, Idle idle = nullptr)
      : idle_(std::move(idle)) {
    options.on_arrival = [this](std::unique_ptr<Arrival> arrival) {
      const std::scoped_lock lock(mutex_);
      if (!closing_) arrivals_.push_back(std::move(arrival));
      waker_.Wake();
    };
    const uint64_t outbound = options.outbound_bytes;
    absl::StatusOr<std::unique_ptr<Port>> port = transport.Open(std::move(options), fallbacks_);
    CHECK_OK(port);
    port_ = *std::move(port);
    if (outbound > 0) std::memcpy(port_->outbound_memory().data(), Pattern().data(), outbound);
  }

  ~RecordingPort() {
    std::unique_lock lock(mutex_);
    closing_ = true;
    auto arrivals = std::exchange(arrivals_, {});
    lock.unlock();
    arrivals.clear();
    port_.reset();
  }

  static constexpr uint64_t kMostOutbound = 5 * kMiB;

  static uint64_t IdOf(const Arrival& arrival) {
    uint64_t id = 0;
    std::memcpy(&id, &arrival.label()[24], sizeof(id));
    return id;
  }

  // Whether the payload is the one that its label names.
  static bool IsIntact(const Arrival& arrival) {
    std::string joined;
    for (const std::span<const std::byte> fragment : arrival.payload()) {
      joined.append(reinterpret_cast<const char*>(fragment.data()), fragment.size());
    }
    return arrival.label() == LabelOf(IdOf(arrival), joined.size()) &&
           joined == std::string_view(Pattern()).substr(IdOf(arrival), joined.size());
  }

  Port& port() { return *port_; }
  std::vector<std::string> fallbacks() const { return fallbacks_.notes(); }

  // In as many fragments as its size allows, up to a number that varies with `id`.
  void Send(PeerLink& link, uint64_t id, uint64_t bytes) {
    const uint64_t count = std::min(bytes, 1 + id % kMaxFragments);
    std::vector<std::span<const std::byte>> payload;
    for (uint64_t i = 0; i < count; ++i) {
      const uint64_t begin = bytes * i / count;
      payload.emplace_back(
          port_->outbound_memory().subspan(id + begin, bytes * (i + 1) / count - begin));
    }
    link.Send(LabelOf(id, bytes), payload, [=, this](absl::Status end) {
      const std::scoped_lock lock(mutex_);
      CHECK(results_.emplace(id, std::move(end)).second) << "done twice";
      waker_.Wake();
    });
  }

  size_t done() {
    const std::scoped_lock lock(mutex_);
    return results_.size();
  }

  size_t arrived() {
    const std::scoped_lock lock(mutex_);
    return arrivals_.size();
  }

  absl::Status AwaitDone(uint64_t id) {
    const std::unique_lock lock = Await([&] { return results_.contains(id); });
    return results_[id];
  }

  std::unique_ptr<Arrival> AwaitArrival() {
    const std::unique_lock lock = Await([&] { return !arrivals_.empty(); });
    std::unique_ptr<Arrival> first = std::move(arrivals_.front());
    arrivals_.pop_front();
    return first;
  }

 private:
  static const std::string& Pattern() {
    static const auto* const pattern = new std::string(RandomBytes(kMostOutbound, 1));
    return *pattern;
  }

  static Label LabelOf(uint64_t id, uint64_t bytes) {
    return std::bit_cast<Label>(std::array{bytes, ~bytes, ~id, id, id + bytes});
  }

  std::unique_lock<std::mutex> Await(const std::function<bool()>& condition) {
    for (const absl::Time start = SteadyNow();;) {
      if (std::unique_lock lock(mutex_); condition()) return lock;
      CHECK_LT(SteadyNow() - start, absl::Seconds(40)) << "it hangs";
      idle_ ? idle_(waker_) : waker_.Wait(absl::Seconds(1));
    }
  }

  const Idle idle_;
  const Waker waker_;
  Fallbacks fallbacks_;
  std::mutex mutex_;
  std::deque<std::unique_ptr<Arrival>> arrivals_;
  std::map<uint64_t, absl::Status> results_;
  bool closing_ = false;
  std::unique_ptr<Port> port_;
};

}  // namespace weightlift
