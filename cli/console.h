// Results go to stdout; all else goes to stderr, a line at a time.
#pragma once

#include <string_view>

#include "absl/status/status.h"

namespace weightlift {

void Say(std::string_view message);
void Warn(std::string_view message);
// For an error that ends the process.
void SayError(std::string_view message);
// Allocates nothing.
void SayOutOfMemory();

// Turns the engine's logged warnings into ours. gRPC's logs repeat what its errors say, and are
// dropped unless GRPC_VERBOSITY is set.
void RouteLibraryLogs();

// For --log-format json. Call it after RouteLibraryLogs, before there are other threads.
void UseJsonLogs();

// For a process that serves others. From now on Say and Warn never wait for stderr: lines that its
// reader is too slow for are dropped and counted. Call it once, after any UseJsonLogs.
void LogInBackground();

// Writes to stdout. Finish reports any failure.
void Print(std::string_view text);

// 0, 2 for a refusal, or 1.
int ExitStatusOf(const absl::Status& status);

// Flushes stdout, prints the error if there is one, and returns the exit status.
int Finish(absl::Status status);

}  // namespace weightlift
