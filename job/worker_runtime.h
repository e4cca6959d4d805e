#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/waker.h"
#include "transport/transport.h"
#include "worker/worker.h"

namespace weightlift {

using Devices = std::vector<std::shared_ptr<Device>>;

// Opens them side by side, since a GPU takes a good part of a second.
absl::StatusOr<Devices> OpenDevices(std::span<const DeviceInfo> devices);

// Worker::Options::pools_lifetime, for a job that never starts over.
inline constexpr absl::Duration kPoolsLifetimeOfOneLoad = absl::Milliseconds(100);

// A worker with its devices and its transport, which it tears down in the right order. Destruction
// waits for the reads in flight.
class WorkerRuntime {
 public:
  // Fills in the devices, the transport and the waking of `options`. `transport` may be null, and
  // `waker` outlives the runtime.
  WorkerRuntime(Devices devices, std::shared_ptr<Transport> transport, Worker::Options options,
                const Waker& waker);

  Worker& worker() { return worker_; }
  const std::string& worker_id() const { return worker_id_; }
  // Woken whenever the worker has something to report.
  const Waker& waker() const { return waker_; }

 private:
  Worker::Options Complete(Worker::Options options) const;

  const Devices devices_;
  const std::shared_ptr<Transport> transport_;
  const Waker& waker_;
  const std::string worker_id_;
  Worker worker_;
};

}  // namespace weightlift
