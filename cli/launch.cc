#include "cli/launch.h"

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <thread>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "cli/console.h"
#include "cli/group_job.h"
#include "cli/roll_call.h"
#include "cli/signals.h"
#include "loader/base/machine.h"
#include "loader/base/parallel.h"
#include "loader/base/status.h"
#include "loader/base/text.h"
#include "loader/device/device_spec.h"
#include "loader/plan/spec.h"
#include "loader/storage/local_storage.h"

namespace weightlift {
namespace {

// A read from storage that hangs cannot be called off. It must not keep a failed job alive.
void ExitSoonWhateverHappens(int exit_status) {
  std::thread([exit_status] {
    std::this_thread::sleep_for(std::chrono::seconds(3));
    std::_Exit(exit_status);
  }).detach();
}

// By default mpirun binds each of one or two ranks to a single core.
void WarnOfNarrowBinding() {
  int neighbours = 0;
  if (!absl::SimpleAtoi(EnvironmentVariable("OMPI_COMM_WORLD_LOCAL_SIZE"), &neighbours)) return;
  const int share = static_cast<int>(std::thread::hardware_concurrency()) / std::max(neighbours, 1);
  if (UsableCores() >= std::min(share, 8)) return;
  Warn(absl::StrCat("this rank is bound to ", Count(UsableCores(), "core"),
                    ", which slows the load; give mpirun --bind-to none"));
}

// All ranks call it, and get the same error if any rank has one.
absl::StatusOr<std::vector<std::unique_ptr<Device>>> OpenDevices(Group& group,
                                                                 const Assignment& own) {
  std::vector<std::unique_ptr<Device>> devices(own.devices.size());
  const absl::Status opened =
      ParallelFor(devices.size(), UsableCores(), [&](size_t i) -> absl::Status {
        WL_ASSIGN_OR_RETURN(devices[i], OpenDevice(own.devices[i]));
        return absl::OkStatus();
      });
  v1::Error error = ToError(Annotate(opened, own.label));
  for (const std::string& bytes : group.AllGather(error.SerializeAsString())) {
    CHECK(error.ParseFromString(bytes));
    WL_RETURN_IF_ERROR(FromError(error));
  }
  return devices;
}

absl::StatusOr<int> RunJob(Group& group, const Flags& flags) {
  WL_ASSIGN_OR_RETURN(const Assignment own, RollCall(group, flags));
  if (group.rank() == 0) WarnOfNarrowBinding();
  WL_ASSIGN_OR_RETURN(const auto devices, OpenDevices(group, own));
  const std::unique_ptr<Storage> storage = NewLocalStorage();
  const Waker& waker = CatchSignals();
  Worker::Options options{.host = {.worker_id = absl::StrCat(group.rank()),
                                   .storage = storage.get(),
                                   .own_checkpoint = flags.checkpoint},
                          .label = own.label,
                          .wake = [&waker] { waker.Wake(); }};
  for (const std::unique_ptr<Device>& device : devices) {
    options.host.devices.push_back(device.get());
  }
  Worker worker(std::move(options));
  const int exit_status = GroupJob(group, worker, waker, flags).Run(own.spec, own.label);
  if (exit_status != 0) ExitSoonWhateverHappens(exit_status);
  return exit_status;
}

}  // namespace

int RunLaunchedLoad(const Flags& flags) {
  const absl::StatusOr<std::unique_ptr<Group>> group = JoinGroup();
  if (!group.ok()) return Finish(flags.error.ok() ? group.status() : flags.error);
  const absl::StatusOr<int> exit_status = RunJob(**group, flags);
  if (exit_status.ok()) return *exit_status;
  return (*group)->rank() == 0 ? Finish(exit_status.status()) : ExitStatusOf(exit_status.status());
}

}  // namespace weightlift
