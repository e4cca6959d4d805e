#include "cli/worker_runtime.h"

#include <chrono>
#include <cstdlib>
#include <thread>
#include <utility>

#include "base/parallel.h"
#include "base/status.h"
#include "cli/child.h"
#include "cli/log_output.h"
#include "loader/device/device_spec.h"
#include "loader/storage/registry.h"

namespace weightlift {

absl::StatusOr<WorkerRuntime> WorkerRuntime::Open(std::unique_ptr<Storage> storage,
                                                  std::unique_ptr<Transport> transport,
                                                  const std::vector<DeviceInfo>& devices,
                                                  Worker::Options options, const Waker& waker) {
  WorkerRuntime runtime{.storage = std::move(storage), .transport = std::move(transport)};
  runtime.devices.resize(devices.size());
  WL_RETURN_IF_ERROR(ParallelFor(devices.size(), UsableCores(), [&](size_t i) -> absl::Status {
    WL_ASSIGN_OR_RETURN(runtime.devices[i], OpenDevice(devices[i]));
    return absl::OkStatus();
  }));
  options.host.storage = runtime.storage.get();
  options.host.transport = runtime.transport.get();
  for (const std::unique_ptr<Device>& device : runtime.devices) {
    options.host.devices.push_back(device.get());
  }
  options.wake = [&waker] { waker.Wake(); };
  runtime.worker = std::make_unique<Worker>(std::move(options));
  return runtime;
}

absl::StatusOr<WorkerRuntime> WorkerRuntime::OpenForJob(const Flags& flags,
                                                        std::unique_ptr<Transport> transport,
                                                        const std::vector<DeviceInfo>& devices,
                                                        Worker::Options options,
                                                        const Waker& waker) {
  if (!flags.command.empty()) options.host.sharing = Sharing::kShareable;
  WL_ASSIGN_OR_RETURN(WorkerRuntime runtime,
                      Open(NewAnyStorage(flags.given_checkpoint), std::move(transport), devices,
                           std::move(options), waker));
  if (flags.command.empty()) return runtime;
  WL_ASSIGN_OR_RETURN(const SocketFolder folder, SocketFolder::Create());
  WL_RETURN_IF_ERROR(ShareServer::Start(*runtime.worker, {.path = folder.socket()}).status());
  return runtime;
}

absl::StatusOr<int> WorkerRuntime::RunCommand(const std::vector<std::string>& command,
                                              const std::string& name, uint64_t version) {
  WL_ASSIGN_OR_RETURN(const SocketFolder folder, SocketFolder::Create());
  WL_ASSIGN_OR_RETURN(share_server, ShareServer::Start(*worker, {.path = folder.socket()}));
  FlushLog();  // The command writes to the same stderr.
  return RunChild(command, WeightsVariables(folder, name, version));
}

void ExitSoonWhateverHappens(int exit_status) {
  std::thread([exit_status] {
    std::this_thread::sleep_for(std::chrono::seconds(3));
    FlushLog();
    std::_Exit(exit_status);
  }).detach();
}

}  // namespace weightlift
