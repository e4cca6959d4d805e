#pragma once

#include "loader/base/waker.h"

namespace weightlift {

// From now on the first SIGINT, SIGTERM or SIGHUP is noted instead of ending the process; the same
// one again ends it. Returns what such a signal wakes, which lasts as long as the process.
Waker& CatchSignals();

// The signal that was caught, or 0.
int CaughtSignal();

// What shells report for a process that a signal ended.
inline int ExitStatusOfSignal(int signal) { return 128 + signal; }

}  // namespace weightlift
