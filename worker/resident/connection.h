#pragma once

#include <poll.h>

#include <atomic>
#include <cstdint>
#include <stop_token>
#include <string>
#include <thread>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "base/descriptor.h"
#include "base/waker.h"
#include "worker/resident/resident_model.h"

namespace weightlift {

class Catalog;

// One program's connection to a ShareServer. Its calls are for the server's thread and never block.
// Only while its request is being answered does it have a thread of its own.
class Connection {
 public:
  // `timeout` bounds the whole request, and each part of the answer. `answered` is woken when
  // Advance has work to do that no poll would show.
  Connection(Descriptor socket, const Catalog& catalog, absl::Duration timeout,
             const Waker& answered);
  // Ends the lease, or cancels the answer and waits for its thread.
  ~Connection();

  bool awaits_request() const { return phase_ == Phase::kReading; }
  absl::Time deadline() const { return awaits_request() ? deadline_ : absl::InfiniteFuture(); }
  pollfd interest() const;

  // Takes the `revents` of a poll for interest(). False once the connection is of no more use.
  bool Advance(int16_t events, absl::Time now);

  // Sends an error as the response. Only if nothing has been sent yet.
  void Refuse(const absl::Status& error) const;

 private:
  enum class Phase : uint8_t { kReading, kAnswering, kLeased };

  absl::Status Read();
  absl::Status StartAnswer();
  void Answer(const std::stop_token& stop);

  const Descriptor socket_;
  const Catalog& catalog_;
  const Waker& answered_;
  const absl::Time deadline_;
  Phase phase_ = Phase::kReading;
  std::string request_;  // With its length in front.
  Hold lease_;           // After the socket, which is polled for as long as this lasts.
  std::atomic<bool> done_ = false;
  std::jthread thread_;  // Last: it uses all of the above.
};

}  // namespace weightlift
