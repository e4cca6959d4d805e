#include "cli/console.h"

#include <array>
#include <cerrno>
#include <cstdio>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log_sink.h"
#include "absl/log/log_sink_registry.h"
#include "absl/strings/str_cat.h"
#include "base/machine.h"
#include "base/status.h"
#include "base/text.h"
#include "cli/json_log.h"
#include "cli/log_output.h"

namespace weightlift {
namespace {

std::string LogLine(LogLevel level, std::string_view message) {
  constexpr std::array kPrefixes = {"", "warning: ", "error: "};
  if (HasJsonLog()) return JsonLogLine(level, message);
  return absl::StrCat("weightlift: ", kPrefixes[static_cast<size_t>(level)], Printable(message),
                      "\n");
}

bool WantsLibraryLogs() { return !EnvironmentVariable("GRPC_VERBOSITY").empty(); }

class LibraryLogSink final : public absl::LogSink {
 public:
  static void Install() {
    absl::InitializeLog();
    absl::SetStderrThreshold(absl::LogSeverity::kFatal);
    static auto* const sink = new LibraryLogSink;
    absl::AddLogSink(sink);
  }

  void Send(const absl::LogEntry& entry) override {
    const absl::LogSeverity severity = entry.log_severity();
    if (severity == absl::LogSeverity::kFatal) {
      // Abseil writes it to stderr itself, where a JSON log would take it for a warning.
      FlushLog();
      if (HasJsonLog() && entry.stacktrace().empty()) SayError(entry.text_message());
    } else if (severity == absl::LogSeverity::kWarning) {
      if (all_ || entry.source_filename().starts_with("loader/")) Warn(entry.text_message());
    } else if (all_) {
      const bool error = severity == absl::LogSeverity::kError;
      WriteLogLine(LogLine(error ? LogLevel::kError : LogLevel::kInfo, entry.text_message()));
    }
  }

 private:
  const bool all_ = WantsLibraryLogs();
};

}  // namespace

void Say(std::string_view message) { WriteLogLine(LogLine(LogLevel::kInfo, message)); }
void Warn(std::string_view message) { WriteLogLine(LogLine(LogLevel::kWarning, message)); }
void SayError(std::string_view message) { WriteFinalLogLine(LogLine(LogLevel::kError, message)); }

void SayOutOfMemory() {
  if (HasJsonLog()) return WriteJsonLastWords("out of host memory");
  WriteLogLastWords("weightlift: error: out of host memory\n");
}

void RouteLibraryLogs() {
  if (!WantsLibraryLogs()) LibraryLogSink::Install();
}

void UseJsonLogs() {
  StartJsonLog();
  if (WantsLibraryLogs()) LibraryLogSink::Install();
}

void LogInBackground() {
  if (WantsLibraryLogs() && !HasJsonLog()) LibraryLogSink::Install();
  StartLogThread([](uint64_t lines) {
    return LogLine(LogLevel::kWarning, absl::StrCat("dropped ", Count(lines, "log line"),
                                                    " while stderr was not being read"));
  });
}

void Print(std::string_view text) {
  FlushLog();  // Both may go to one terminal.
  std::fwrite(text.data(), 1, text.size(), stdout);
}

int ExitStatusOf(const absl::Status& status) {
  if (status.ok()) return 0;
  return IsRefusal(status) ? 2 : 1;
}

int Finish(absl::Status status) {
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) {
    status.Update(absl::DataLossError(absl::StrCat("cannot write the result: ", ErrnoText(errno))));
  }
  if (!status.ok()) SayError(status.message());
  return ExitStatusOf(status);
}

}  // namespace weightlift
