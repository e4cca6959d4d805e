#pragma once

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "base/waker.h"
#include "weightlift/internal/control.pb.h"
#include "worker/worker.h"

namespace weightlift {

// Returns OK once `worker` holds its committed part of `record`, a load that has succeeded. If it
// has restarted since, it reads the part from storage by itself, provided that the files are the
// very ones that the other hosts loaded. The worker wakes `waker`, and nobody else is calling it.
// CANCELLED once a signal is caught.
absl::Status EnsurePart(Worker& worker, const Waker& waker, const internal::LoadRecord& record,
                        absl::Duration stall_timeout);

}  // namespace weightlift
