// The connections of the process, and the few threads that serve them. Thread-safe. The threads
// start when they are needed, and take no signals. A forked child starts with an empty pool, and
// exit stops the threads where they are.
#pragma once

#include <memory>

#include "loader/storage/http/http_try.h"

namespace weightlift {

inline constexpr int kConnectionsPerHost = 64;

// Tries get their host's connections in turn. An `urgent` one goes first: it has queued before.
void StartTry(std::shared_ptr<HttpTry> attempt, bool urgent);

// Does not wait, so the try's sink may still be called for a moment. The try may never finish.
void CancelTry(HttpTry& attempt);

}  // namespace weightlift
