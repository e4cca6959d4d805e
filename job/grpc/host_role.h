#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "loader/device/device.h"
#include "transport/grpc/endpoint.h"
#include "weightlift/internal/one_shot.pb.h"

namespace weightlift {

// One host's place in a one-shot job, which host 0 leads.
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

}  // namespace weightlift
