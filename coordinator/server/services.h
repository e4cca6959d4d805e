// The gRPC handlers, which only translate. The runtime and the port outlive them.
#pragma once

#include <grpcpp/impl/service_type.h>

#include <memory>

#include "coordinator/server/coordinator_runtime.h"
#include "transport/grpc/listening_port.h"

namespace weightlift {

// weightlift.v1.Coordinator, for clients.
std::unique_ptr<grpc::Service> NewApiService(CoordinatorRuntime& runtime,
                                             const ListeningPort& port);

}  // namespace weightlift
