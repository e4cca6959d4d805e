#include "loader/storage/server_wait.h"

#include <algorithm>
#include <atomic>

#include "base/clock.h"

namespace weightlift {
namespace {

// When the last wait ends, in milliseconds of SteadyNow. Unlike a count of waiting threads, it is
// still true in a forked child.
std::atomic<int64_t> waits_end = 0;

}  // namespace

void NoteServerWait(absl::Duration wait) {
  const int64_t end = absl::ToUnixMillis(SteadyNow() + wait);
  for (int64_t known = waits_end; known < end && !waits_end.compare_exchange_weak(known, end);) {
  }
}

uint64_t ServerWaitSteps() { return std::min(absl::ToUnixMillis(SteadyNow()), waits_end.load()); }

}  // namespace weightlift
