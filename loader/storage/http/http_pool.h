// The connections of the process, and the few threads that serve them. Thread-safe. The threads
// start when they are needed, and take no signals. A forked child starts afresh, and exit stops
// them where they are.
#pragma once

#include <memory>

#include "loader/storage/http/http_try.h"

namespace weightlift {

inline constexpr int kConnectionsPerHost = 64;

// Tries get their host's connections in turn. An `urgent` one goes first: it has queued before.
void StartTry(std::shared_ptr<HttpTry> attempt, bool urgent);

// Does not wait, so its sink may still be called for a moment. It may never finish.
void CancelTry(HttpTry& attempt);

}  // namespace weightlift
