#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "base/waker.h"
#include "coordinator/membership/fleet.h"
#include "weightlift/internal/control.pb.h"

namespace weightlift {

// What a channel has received since it was last asked.
struct Delivery {
  // A message from another host's worker.
  struct FromWorker {
    std::string worker;
    // Nothing if its connection has ended.
    std::optional<internal::WorkerMessage> message;
  };

  // For the leader.
  std::vector<FromWorker> messages;
  absl::Status cancel;  // Unless it is OK, some host asks to end the job with it.

  // For the other hosts.
  bool reconnected = false;  // What is sent from now on goes over a new connection.
  std::vector<std::shared_ptr<const internal::Command>> commands;

  // For all. The job is over.
  std::optional<internal::Outcome> outcome;
};

// One host's connection to the others of a job. It carries control messages between the leader,
// which runs the coordinator, and the other hosts' workers; weights go through a Transport. It is
// for one thread, and only Wait waits.
class Channel {
 public:
  virtual ~Channel() = default;

  virtual bool leads() const = 0;

  // From the leader, to other hosts. These and the next may be lost.
  virtual void SendCommands(std::span<const Outgoing> commands) = 0;
  // From any other host.
  virtual void SendToLeader(const internal::WorkerMessage& message) = 0;
  // From the leader. Poll then gives the outcome on every host, this one too.
  virtual void Announce(internal::Outcome outcome) = 0;

  virtual Delivery Poll() = 0;

  // Waits until Poll may have more, `waker` is woken, or the time is up.
  virtual void Wait(const Waker& waker, absl::Duration timeout) {
    if (timeout > absl::ZeroDuration()) waker.Wait(timeout);
  }
};

// The channel of a job that has one host.
class InProcessChannel final : public Channel {
 public:
  bool leads() const override { return true; }
  void SendCommands(std::span<const Outgoing> /*commands*/) override {}
  void SendToLeader(const internal::WorkerMessage& /*message*/) override {}
  void Announce(internal::Outcome outcome) override { outcome_ = std::move(outcome); }
  Delivery Poll() override { return {.outcome = std::exchange(outcome_, std::nullopt)}; }

 private:
  std::optional<internal::Outcome> outcome_;
};

}  // namespace weightlift
