#pragma once

#include "base/waker.h"

namespace weightlift {

// Lets SIGINT, SIGTERM and SIGHUP end a container's first process as they would any other. The
// kernel drops them for that one unless it has a handler.
void HeedSignalsAsFirstProcess();

// From now on the first SIGINT, SIGTERM or SIGHUP is noted instead of ending the process; the same
// one again ends it. Returns what such a signal wakes, which lasts as long as the process.
Waker& CatchSignals();

// For another handler, which has taken over such a signal. Async-signal-safe.
void NoteSignal(int signal);

// The signal that was caught, or 0.
int CaughtSignal();

// What shells report for a process that a signal ended.
inline int ExitStatusOfSignal(int signal) { return 128 + signal; }

}  // namespace weightlift
