#include "job/worker_runtime.h"

#include <utility>

#include "base/parallel.h"
#include "base/status.h"
#include "loader/device/device_spec.h"

namespace weightlift {

absl::StatusOr<Devices> OpenDevices(std::span<const DeviceInfo> devices) {
  Devices opened(devices.size());
  WL_RETURN_IF_ERROR(ParallelFor(devices.size(), UsableCores(), [&](size_t i) -> absl::Status {
    WL_ASSIGN_OR_RETURN(opened[i], OpenDevice(devices[i]));
    return absl::OkStatus();
  }));
  return opened;
}

WorkerRuntime::WorkerRuntime(Devices devices, std::shared_ptr<Transport> transport,
                             Worker::Options options, const Waker& waker)
    : devices_(std::move(devices)),
      transport_(std::move(transport)),
      waker_(waker),
      worker_id_(options.host.worker_id),
      worker_(Complete(std::move(options))) {}

Worker::Options WorkerRuntime::Complete(Worker::Options options) const {
  for (const std::shared_ptr<Device>& device : devices_)
    options.host.devices.push_back(device.get());
  options.host.transport = transport_.get();
  options.wake = [&waker = waker_] { waker.Wake(); };
  return options;
}

}  // namespace weightlift
