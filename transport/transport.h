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
using Label = std::array<std::byte, 40>;

// A payload, as the pieces of memory that it is made of, in order.
using Fragments = std::span<const std::span<const std::byte>>;
// The most that one message may be gathered from.
inline constexpr size_t kMaxFragments = 16;

inline uint64_t BytesOf(Fragments payload) {
  uint64_t bytes = 0;
  for (const std::span<const std::byte> fragment : payload) bytes += fragment.size();
  return bytes;
}

// A received message. Destroying it, on any thread, gives its sender the credit back.
class Arrival {
 public:
  virtual ~Arrival() = default;

  virtual const Label& label() const = 0;

  // In the transport's memory. It does not change while this exists.
  virtual Fragments payload() const = 0;

  // Whether the payload is its sender's very memory, so that nothing can have garbled it.
  virtual bool is_shared() const = 0;

  // Room for a copy of the payload in the port's inbound memory, unless the payload lies there.
  virtual std::span<std::byte> spare_room() const = 0;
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

  // There is at least one fragment. None is empty, and each lies in the port's outbound memory and
  // stays as it is until `done`. Messages may arrive in any order.
  virtual void Send(const Label& label, Fragments payload, Done done) = 0;

  // Whether its messages become Arrivals that are shared.
  virtual bool shares_memory() const { return false; }
};

// The settings of a Port: its load, its buffer sizes and its receive callback.
struct PortOptions {
  uint64_t load = 0;
  // The addresses that the port expects to send to, so that its memory can suit them. Others can be
  // reached too.
  std::vector<std::string> peers;
  // The largest payload, in either direction.
  uint64_t message_bytes = 0;
  // The size of the outbound memory.
  uint64_t outbound_bytes = 0;
  // How many messages may be here at once, as Arrivals or on their way into one. More wait at their
  // senders. 0 for a port that only sends, of which a load may have one besides its receiving port.
  uint32_t inbound_messages = 0;
  // Called from any thread. It does not wait.
  std::function<void(std::unique_ptr<Arrival>)> on_arrival;
  // The most connections of one link, for a transport in which one cannot fill the network.
  uint32_t connections = 1;
};

// One load's end of a transport. Thread-safe.
class Port {
 public:
  // Destroy a port after its links and its Arrivals. It waits for no peer. Afterwards nothing is
  // called back, and the caller leaves the payloads of messages that were not done as they are.
  virtual ~Port() = default;

  // The caller's memory for payloads, and the port's for those that arrive, which has room for
  // `inbound_messages`. Both are page-aligned.
  virtual std::span<std::byte> outbound_memory() const = 0;
  virtual std::span<std::byte> inbound_memory() const = 0;

  // Takes the pages of some of the outbound memory, more quickly than writing to it would.
  virtual void MakeResident(std::span<std::byte> memory) const = 0;

  // Keeps the outbound memory mapped, also past the port.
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
