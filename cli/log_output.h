// Takes the log's lines to stderr, whatever their format. Thread-safe.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace weightlift {

// The log goes to `fd` from now on. Call it before there are other threads.
void SetLogDescriptor(int fd);

// From now on a thread does the writing, so that a reader that stalls holds up nobody. When too
// much is waiting, lines are dropped until the rest is out, and `describe_gap` makes the line that
// stands in their place. Call it once.
void StartLogThread(std::string (*describe_gap)(uint64_t lines));

// `line` ends in a newline.
void WriteLogLine(std::string line);

// For the error that ends the process. It is never dropped, and this returns once it is out, or
// once the reader has taken nothing for 5 s.
void WriteFinalLogLine(std::string line);

// The same, but allocates nothing and takes no lock.
void WriteLogLastWords(std::string_view line);

// Returns once all lines are out, or the reader has taken nothing for a second. Safe in a signal
// handler.
void FlushLog();

// Since the process started.
uint64_t DroppedLogLines();

}  // namespace weightlift
