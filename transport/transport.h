// How weights travel between workers: large one-way messages.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/fallbacks.h"

namespace weightlift {

// A fixed-size header that says what a message holds. Transports do not look inside.
using Label = std::array<std::byte, 32>;

// A received message. Destroying it, on any thread, gives its sender the credit back.
class Arrival {
 public:
  virtual ~Arrival() = default;

  virtual const Label& label() const = 0;

  // The payload's fragments in order, in the transport's memory. It does not change while this
  // exists.
  virtual std::span<const std::span<const std::byte>> payload() const = 0;
};

// A connection to one peer's port for the same load. For one thread, and none of its calls waits.
class PeerLink {
 public:
  // OK when the message's credit is back: it has left the link, and takes no room on its way. An
  // error when the link has failed or the peer has no such port; the message may still have come.
  // Called once, from any thread, perhaps within Send.
  using Done = std::function<void(absl::Status)>;

  // Closes the connection. Messages on their way end as soon as they safely can, which for a peer
  // that reads this process's memory is only when it has finished or died.
  virtual ~PeerLink() = default;

  // `payload` is not empty, lies in the port's memory and stays as it is until `done`.
  virtual void Send(const Label& label, std::span<const std::byte> payload, Done done) = 0;
};

// The settings of a Port: its load, its buffer sizes and its receive callback.
struct PortOptions {
  uint64_t load = 0;
  // The addresses that the port expects to send to, so that its memory can suit them. Others can be
  // reached too.
  std::vector<std::string> peers;
  // The largest payload, in either direction.
  uint64_t message_bytes = 0;
  // How much of the port's memory is the caller's, for payloads.
  uint64_t outbound_bytes = 0;
  // How many messages may be here at once, as Arrivals or on their way into one. More wait at their
  // senders. 0 for a port that only sends, of which a load may have one besides its receiving port.
  uint32_t inbound_messages = 0;
  // Called from any thread. It does not wait.
  std::function<void(std::unique_ptr<Arrival>)> on_arrival;
};

// One load's end of a transport. Thread-safe.
class Port {
 public:
  // Destroy a port after its links and its Arrivals. It waits for no peer. Afterwards nothing is
  // called back, and the caller leaves the payloads of messages that were not done as they are.
  virtual ~Port() = default;

  // The port's memory, page-aligned: the caller's `outbound_bytes`, and after them any that
  // payloads arrive in, which are at most `inbound_messages` times `message_bytes`.
  virtual std::span<std::byte> memory() const = 0;

  // Keeps that memory mapped, also past the port.
  virtual std::shared_ptr<void> RetainMemory() const = 0;

  // `address` is from a transport of the same kind, this very one included. One that is garbled or
  // cannot be reached shows in each message's `done`, within seconds.
  virtual std::unique_ptr<PeerLink> Connect(const std::string& address) = 0;
};

// A worker's means of reaching its peers, with a Port for each load. Thread-safe. It outlives its
// ports.
class Transport {
 public:
  virtual ~Transport() = default;

  // What peers give to Connect. Empty while this worker cannot be reached. Does not wait.
  virtual std::string address() const = 0;

  virtual absl::StatusOr<std::unique_ptr<Port>> Open(PortOptions options, Fallbacks& fallbacks) = 0;
};

}  // namespace weightlift
