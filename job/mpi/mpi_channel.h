#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "job/channel.h"
#include "transport/mpi/group.h"
#include "transport/mpi/mpi_transport.h"

namespace weightlift {

// The channel among the ranks of mpirun. Rank 0 leads, and each worker's id is its rank. A signal
// on any rank cancels the job on all. It also serves one process that is alone.
class MpiChannel final : public Channel {
 public:
  // What the channel needs of the process.
  struct Options {
    // For messages: "rank 2 on node7".
    std::string label;
    // Gives the signal that has been caught, or 0.
    std::function<int()> caught_signal;
    // When rank 0 has been silent for `stall_timeout`, this reports the error and gives the exit
    // status with which all ranks are then ended.
    absl::Duration stall_timeout;
    std::function<int(const absl::Status&)> on_stall;
  };

  // Both outlive it. A process that is alone has no `pump`.
  MpiChannel(Group& group, MpiPump* pump, Options options)
      : group_(group), pump_(pump), options_(std::move(options)) {}

  bool leads() const override { return group_.rank() == 0; }
  void SendCommands(std::span<const Outgoing> commands) override;
  void SendToLeader(const internal::WorkerMessage& message) override;
  void Announce(internal::Outcome outcome) override;
  Delivery Poll() override;
  void Wait(const Waker& waker, absl::Duration timeout) override;

  // The signal that has cancelled the job, on whichever rank, or 0.
  int signal() const { return signal_; }

 private:
  enum Tag : uint8_t { kCommand, kWorkerMessage, kInterrupted, kAlive, kOutcome };

  void Send(int to, Tag tag, std::shared_ptr<const std::string> bytes);
  void SendToOthers(Tag tag, const std::shared_ptr<const std::string>& bytes);
  void Receive(const Group::Message& message, Delivery& delivery);
  void WatchLeader(absl::Duration turn);

  Group& group_;
  MpiPump* const pump_;
  const Options options_;
  std::optional<internal::Outcome> announced_;
  int signal_ = 0;
  bool interrupted_ = false;
  bool active_ = false;  // Whether a message has moved since the last Wait.
  absl::Duration nap_;
  absl::Time polled_ = absl::InfiniteFuture();
  absl::Duration silence_;  // Of rank 0.
  absl::Time next_sign_of_life_ = absl::InfinitePast();
};

}  // namespace weightlift
