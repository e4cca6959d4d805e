// What the flags say of a worker that reaches its coordinator over gRPC.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "cli/flags.h"
#include "loader/device/device.h"
#include "transport/transport.h"

namespace weightlift {

// From the flag, else from Kubernetes' or Slurm's variable.
absl::StatusOr<std::optional<uint32_t>> HostIndexFrom(const Flags& flags);

absl::StatusOr<std::vector<DeviceInfo>> OwnDevices(const Flags& flags);

// Empty if `text` is. An error names `flag`.
absl::StatusOr<std::optional<NetworkAddress>> AddressFlag(std::string_view flag,
                                                          const std::string& text);

// Warns if --insecure has opened a listener to others, who can then do `what`.
void WarnIfOpen(const Endpoint& listening, std::string_view what);

absl::StatusOr<std::unique_ptr<Transport>> OpenTransport(const Flags& flags,
                                                         const Endpoint& coordinator);

}  // namespace weightlift
