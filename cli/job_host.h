// What the hosts of mpirun and of a one-shot job do alike, before and after the load.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cli/flags.h"
#include "job/job.h"

namespace weightlift {

// With a command in `flags`, the weights are shareable, and whatever would keep that command from
// attaching is an error now and not after the load. `transport` may be null.
absl::StatusOr<std::unique_ptr<WorkerRuntime>> OpenJobRuntime(
    const Flags& flags, std::unique_ptr<Transport> transport,
    const std::vector<DeviceInfo>& devices, Worker::Options options, const Waker& waker);

// On the leader, after a success.
void PrintJobResult(const JobResult& result, const Flags& flags);

// Serves the weights in a private folder, and runs the command as RunChild does. Until then there
// is no file, so a load that ends abruptly leaves none behind.
absl::StatusOr<int> RunCommand(Worker& worker, const std::vector<std::string>& command,
                               const std::string& name, uint64_t version);

// A read from storage that hangs cannot be called off, and tearing down waits for it. This ends the
// process in a few seconds regardless.
void ExitSoonWhateverHappens(int exit_status);

}  // namespace weightlift
