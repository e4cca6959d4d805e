#include "base/parallel.h"

#include <sched.h>

#include <algorithm>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

namespace weightlift {

int UsableCores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

absl::Status ParallelFor(size_t count, int threads, absl::FunctionRef<absl::Status(size_t)> body) {
  std::mutex mutex;
  size_t next = 0;
  size_t first_failed = count;
  absl::Status error;
  const auto work = [&] {
    std::unique_lock lock(mutex);
    while (next < count && error.ok()) {
      const size_t i = next++;
      lock.unlock();
      absl::Status status = body(i);
      lock.lock();
      if (!status.ok() && i < first_failed) {
        first_failed = i;
        error = std::move(status);
      }
    }
  };
  std::vector<std::jthread> helpers;
  for (size_t i = 1; i < std::min<size_t>(count, threads); ++i) {
    try {
      helpers.emplace_back(work);
    } catch (const std::system_error&) {
      break;  // At the limit on threads: those that started do all the work.
    }
  }
  work();
  helpers.clear();
  return error;
}

}  // namespace weightlift
