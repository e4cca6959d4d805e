// Links between workers on one machine. A receiver maps its sender's memory and reads payloads
// where they lie, so only labels and credits cross the socket.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "transport/peer_address.h"
#include "transport/port_core.h"
#include "transport/shm/shm_socket.h"

namespace weightlift {

// Port memory that local peers can map. In huge pages where the system grants them.
// `bytes` is positive.
absl::StatusOr<PortMemory> NewSharedPortMemory(uint64_t bytes, Fallbacks& fallbacks);

// Both ends of a worker's links with its local peers, served by one thread. Local peers have the
// same kernel, network namespace and user. Thread-safe.
class SharedMemoryTransport {
 public:
  // Serves `ports`, which outlive it, to whoever has the token of `own`, and adds its socket to
  // that address if it can listen.
  SharedMemoryTransport(PeerAddress& own, const PortTable& ports);

  // Outbound memory that suits the port's peers.
  absl::StatusOr<PortMemory> MemoryFor(const PortOptions& options, Fallbacks& fallbacks) const;

  // Null if the peer is to be reached over the network.
  std::unique_ptr<PeerLink> Connect(const std::shared_ptr<PortCore>& port, const PeerAddress& peer);

 private:
  bool IsLocal(const PeerAddress& peer) const;

  const PeerAddress own_;
  absl::Status why_deaf_;
  std::optional<ShmLoop> loop_;
};

}  // namespace weightlift
