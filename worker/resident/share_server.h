#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace weightlift {

class Worker;

// The path, access and limits of a ShareServer's socket.
struct SocketOptions {
  std::string path;
  // A group's name or number. If empty, only the socket's owner can connect.
  std::string group;
  // The time for a program to send its request, and to take each part of the answer.
  absl::Duration timeout = absl::Seconds(10);
  size_t max_connections = 1024;
};

// The server that hands a worker's resident weights to programs, as attach.proto describes. It
// serves on threads of its own, whether or not the worker is being polled.
class ShareServer {
 public:
  // Creates the socket and any folders above it, in place of one that nothing listens on.
  // ALREADY_EXISTS for a live socket or another kind of file; INVALID_ARGUMENT for an unknown
  // group.
  static absl::StatusOr<std::unique_ptr<ShareServer>> Start(Worker& worker,
                                                            const SocketOptions& options);

  // Removes the socket and ends all leases. Programs keep their mappings.
  virtual ~ShareServer() = default;
};

}  // namespace weightlift
