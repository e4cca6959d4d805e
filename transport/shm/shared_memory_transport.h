// Links between workers on one machine. A receiver maps its sender's memory and reads payloads
// where they lie, so only labels and credits cross the socket.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "transport/peer_address.h"
#include "transport/port_core.h"
#include "transport/shm/shm_socket.h"

namespace weightlift {

// Port memory that local peers can map. Resident, and in huge pages where the system grants them.
// `bytes` is positive.
absl::StatusOr<PortMemory> NewSharedPortMemory(uint64_t bytes, Fallbacks& fallbacks);

// Both ends of a worker's links with its local peers, served by one thread. Thread-safe.
class SharedMemoryTransport {
 public:
  // Serves `ports`, which outlive it, on `listener` to whoever has `token`.
  SharedMemoryTransport(Descriptor listener, const std::string& token, const PortTable& ports);

  // A link to a local peer. The port's memory must be from NewSharedPortMemory.
  absl::StatusOr<std::unique_ptr<PeerLink>> Connect(std::shared_ptr<PortCore> port,
                                                    const PeerAddress& peer);

 private:
  ShmLoop loop_;
};

}  // namespace weightlift
