// The log of --log-format json: one object for each line on stderr.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace weightlift {

enum class LogLevel : uint8_t { kInfo, kWarning, kError };

// From here on, what libraries write to stderr by themselves becomes warnings in this format too.
// Call it once, before there are other threads.
void StartJsonLog();
bool HasJsonLog();

// After StartJsonLog. `message` may be any bytes. The thread's LogSubject gives the other fields.
std::string JsonLogLine(LogLevel level, std::string_view message);
// Allocates nothing. `message` is short, and needs no escapes.
void WriteJsonLastWords(const char* message);

// The worker id of the lines whose subject has none.
void NameWorkerInLog(std::string_view id);

// Ends the catching of what others write to stderr, so that a command that is started next has the
// real one. Does nothing without a JSON log.
void ReturnStderr();

}  // namespace weightlift
