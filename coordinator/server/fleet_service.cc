#include <pthread.h>

#include <system_error>
#include <thread>
#include <utility>

#include "base/status.h"
#include "coordinator/server/services.h"
#include "transport/grpc/connection.h"
#include "transport/grpc/frames.h"
#include "weightlift/internal/fleet.grpc.pb.h"

namespace weightlift {
namespace {

// The gRPC handler of weightlift.internal.Fleet: one stream for each worker.
class FleetService final : public internal::Fleet::Service {
 public:
  using Stream = grpc::ServerReaderWriter<internal::Frame, internal::Frame>;

  FleetService(CoordinatorRuntime& runtime, const ListeningPort& port)
      : runtime_(runtime), port_(port) {}

  grpc::Status Join(grpc::ServerContext* call, Stream* stream) override {
    return ToGrpc(Serve(*call, *stream));
  }

 private:
  absl::Status Serve(grpc::ServerContext& call, Stream& stream) {
    WL_RETURN_IF_ERROR(port_.Authenticate(call));
    internal::WorkerMessage message;
    if (!ReadFramed(stream, message) || !message.has_state()) {
      return absl::InvalidArgumentError("a worker must begin with its state");
    }
    WL_ASSIGN_OR_RETURN(const std::shared_ptr<CoordinatorRuntime::Link> link,
                        runtime_.Connect(message));
    std::jthread writer;
    try {
      writer = std::jthread([&] {
        pthread_setname_np(pthread_self(), "commands");
        // The empty command tells the worker that it is registered.
        auto command = std::make_shared<const std::string>();
        while (command != nullptr && WriteFramed(stream, *command))
          command = runtime_.NextCommand(*link);
        call.TryCancel();
      });
    } catch (const std::system_error&) {
      runtime_.Close(*link);
      return absl::ResourceExhaustedError("the coordinator cannot start another thread");
    }
    while (ReadFramed(stream, message)) runtime_.Receive(*link, std::exchange(message, {}));
    runtime_.Close(*link);
    call.TryCancel();
    return absl::OkStatus();
  }

  CoordinatorRuntime& runtime_;
  const ListeningPort& port_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewFleetService(CoordinatorRuntime& runtime,
                                               const ListeningPort& port) {
  return std::make_unique<FleetService>(runtime, port);
}

}  // namespace weightlift
