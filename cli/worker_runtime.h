#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/waker.h"
#include "cli/flags.h"
#include "transport/transport.h"
#include "worker/resident/share_server.h"
#include "worker/worker.h"

namespace weightlift {

// A worker with all that it needs, torn down in the right order.
struct WorkerRuntime {
  // Fills in the storage, transport, devices and waking of `options`. `transport` may be null.
  static absl::StatusOr<WorkerRuntime> Open(std::unique_ptr<Storage> storage,
                                            std::unique_ptr<Transport> transport,
                                            const std::vector<DeviceInfo>& devices,
                                            Worker::Options options, const Waker& waker);

  // For a host of a job. With a command in `flags`, the weights are shareable, and whatever would
  // keep that command from attaching is an error now and not after the load.
  static absl::StatusOr<WorkerRuntime> OpenForJob(const Flags& flags,
                                                  std::unique_ptr<Transport> transport,
                                                  const std::vector<DeviceInfo>& devices,
                                                  Worker::Options options, const Waker& waker);

  // Serves the weights in a private folder, and runs the command as RunChild does. Until then there
  // is no file, so a load that ends abruptly leaves none behind.
  absl::StatusOr<int> RunCommand(const std::vector<std::string>& command, const std::string& name,
                                 uint64_t version);

  std::unique_ptr<Storage> storage;
  std::unique_ptr<Transport> transport;
  std::vector<std::unique_ptr<Device>> devices;
  std::unique_ptr<Worker> worker;
  std::unique_ptr<ShareServer> share_server;
};

// A read from storage that hangs cannot be called off, and tearing down waits for it. This ends the
// process in a few seconds regardless.
void ExitSoonWhateverHappens(int exit_status);

}  // namespace weightlift
