#include "cli/console.h"

#include <cerrno>
#include <cstdio>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log_sink.h"
#include "absl/log/log_sink_registry.h"
#include "absl/strings/str_cat.h"
#include "loader/base/machine.h"
#include "loader/base/status.h"
#include "loader/base/text.h"

namespace weightlift {

void Say(std::string_view message) {
  std::fputs(absl::StrCat("weightlift: ", Printable(message), "\n").c_str(), stderr);
}

void Warn(std::string_view message) { Say(absl::StrCat("warning: ", message)); }

void RouteLibraryLogs() {
  class Sink final : public absl::LogSink {
   public:
    void Send(const absl::LogEntry& entry) override {
      if (entry.log_severity() == absl::LogSeverity::kWarning &&
          entry.source_filename().starts_with("loader/")) {
        Warn(entry.text_message());
      }
    }
  };
  if (!EnvironmentVariable("GRPC_VERBOSITY").empty()) return;
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverity::kFatal);
  static auto* const sink = new Sink;
  absl::AddLogSink(sink);
}

void Print(std::string_view text) { std::fwrite(text.data(), 1, text.size(), stdout); }

int ExitStatusOf(const absl::Status& status) {
  if (status.ok()) return 0;
  return IsRefusal(status) ? 2 : 1;
}

int Finish(absl::Status status) {
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) {
    status.Update(absl::DataLossError(absl::StrCat("cannot write the result: ", ErrnoText(errno))));
  }
  if (!status.ok()) Say(absl::StrCat("error: ", status.message()));
  return ExitStatusOf(status);
}

}  // namespace weightlift
