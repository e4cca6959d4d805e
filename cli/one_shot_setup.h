// What the flags and the environment say of a host of a one-shot job.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "cli/flags.h"
#include "job/grpc/host_role.h"
#include "transport/transport.h"

namespace weightlift {

// Makes every check that needs no other host.
absl::StatusOr<HostRole> RoleFrom(const Flags& flags);

// May wait for DNS.
absl::StatusOr<std::unique_ptr<Transport>> OpenHostTransport(Flags flags, const HostRole& role);

}  // namespace weightlift
