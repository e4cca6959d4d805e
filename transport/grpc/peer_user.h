// The user at the other end of a TCP connection within this machine, by the kernel's account.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>

#include "transport/grpc/endpoint.h"

namespace weightlift {

enum class SocketTable : uint8_t {
  kSockDiag,  // One look-up, but not every kernel or sandbox has it.
  kProcNet,   // A walk over all sockets of the network namespace.
};

// The owner of the socket at `peer` that is connected to `own`. Both hosts are numeric. Empty if no
// process holds such a socket, as before it is accepted and after it is closed, or if its user is
// unknown in this user namespace.
std::optional<uid_t> PeerUser(const NetworkAddress& own, const NetworkAddress& peer,
                              SocketTable table);

// The same, from the first table that has an answer.
std::optional<uid_t> PeerUser(const NetworkAddress& own, const NetworkAddress& peer);

bool IsOwnUserOrRoot(uid_t user);

}  // namespace weightlift
