// What the flags and the environment say of a host of a one-shot job.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cli/flags.h"
#include "loader/device/device.h"
#include "transport/grpc/endpoint.h"
#include "transport/transport.h"
#include "weightlift/internal/one_shot.pb.h"

namespace weightlift {

struct HostRole {
  uint32_t index() const { return heartbeat.index(); }
  const std::string& worker_id() const { return request.workers(static_cast<int>(index())); }

  // The same on all hosts.
  v1::LoadRequest request;
  internal::HeartbeatRequest heartbeat;
  std::vector<DeviceInfo> devices;
  // Host 0 by the address that all were given.
  Endpoint coordinator;
  // Host 0 as this host dials it, which for host 0 itself takes no DNS.
  Endpoint dialed;
  // On host 0.
  std::optional<Endpoint> listening;
};

// Makes every check that needs no other host.
absl::StatusOr<HostRole> RoleFrom(const Flags& flags);

// May wait for DNS.
absl::StatusOr<std::unique_ptr<Transport>> OpenHostTransport(Flags flags, const HostRole& role);

}  // namespace weightlift
