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

// Resident, and in huge pages where the system grants them. `bytes` is positive.
absl::StatusOr<PortMemory> NewSharedPortMemory(uint64_t bytes, Fallbacks& fallbacks);

// Thread-safe.
class SharedMemoryTransport {
 public:
  // Serves `ports`, which outlive it, on `listener` to whoever has `token`.
  SharedMemoryTransport(Descriptor listener, const std::string& token, const PortTable& ports);

  // The port's memory is shared.
  absl::StatusOr<std::unique_ptr<PeerLink>> Connect(std::shared_ptr<PortCore> port,
                                                    const PeerAddress& peer);

 private:
  ShmLoop loop_;
};

}  // namespace weightlift
