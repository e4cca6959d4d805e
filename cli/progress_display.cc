#include "cli/progress_display.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/machine.h"
#include "base/text.h"
#include "cli/console.h"
#include "cli/json_log.h"
#include "cli/log_output.h"
#include "monitor/log_subject.h"

namespace weightlift {
namespace {

constexpr absl::Duration kBarInterval = absl::Milliseconds(100);
constexpr absl::Duration kLogInterval = absl::Seconds(5);
constexpr int kUsualColumns = 80;

// mpirun gives its ranks a pipe, and copies from there to its own stderr.
bool LauncherHasTerminal() {
  const std::filesystem::path parent = absl::StrCat("/proc/", getppid());
  std::error_code unknown;
  const std::string program = std::filesystem::read_symlink(parent / "exe", unknown).filename();
  const std::string sink = std::filesystem::read_symlink(parent / "fd/2", unknown);
  return (program == "prte" || program == "prterun" || program == "orterun") &&
         (sink.starts_with("/dev/pts/") || sink.starts_with("/dev/tty"));
}

std::optional<int> TerminalColumns() {
  if (HasJsonLog() || EnvironmentVariable("TERM") == "dumb") return std::nullopt;
  winsize size{};
  if (ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0) {
    return size.ws_col > 0 ? size.ws_col : kUsualColumns;
  }
  return LauncherHasTerminal() ? std::optional(kUsualColumns) : std::nullopt;
}

}  // namespace

ProgressDisplay::ProgressDisplay(const char* doing) : doing_(doing), columns_(TerminalColumns()) {}

void ProgressDisplay::Show(const v1::Model& model, const v1::Report& report, absl::Time now) {
  const LogSubject subject({.name = model.name(), .version = model.version()});
  if (model.state() <= v1::Model::LOADING && model.detail() != detail_) {
    detail_ = model.detail();
    if (!detail_.empty()) Say(detail_);
    bar_is_last_line_ = false;
  }
  while (warnings_ < report.warnings_size()) {
    Warn(report.warnings(warnings_++));
    bar_is_last_line_ = false;
  }
  if (model.state() >= v1::Model::LOADING && model.state() <= v1::Model::READY) {
    ShowBytes(model.done_bytes(), model.total_bytes(), now);
  }
}

void ProgressDisplay::ShowBytes(uint64_t done, uint64_t total, absl::Time now) {
  done = std::min(done, total);
  if (complete_ || (now < next_ && done < total)) return;
  complete_ = done == total;
  next_ = now + (columns_.has_value() ? kBarInterval : kLogInterval);
  started_ = started_.value_or(now);

  const double share = complete_ ? 1 : static_cast<double>(done) / static_cast<double>(total);
  const absl::Duration elapsed = now - *started_;
  std::string text = absl::StrFormat("%d%%  %s of %s", static_cast<int>(share * 100),
                                     FormatBytes(done), FormatBytes(total));
  if (done > 0 && elapsed > absl::ZeroDuration()) {
    const absl::Duration left = absl::Ceil(elapsed * (1 - share) / share, absl::Seconds(1));
    absl::StrAppend(&text, "  ",
                    FormatRate(static_cast<double>(done) / absl::ToDoubleSeconds(elapsed)), "  ",
                    complete_ ? "0s" : absl::FormatDuration(left), " left");
  }
  if (!columns_.has_value()) return Say(absl::StrCat(doing_, ": ", text));

  const int width = std::clamp(*columns_ - 58, 5, 40);
  const int filled = static_cast<int>(share * width);
  const std::string line =
      absl::StrCat("[", std::string(filled, '#'), std::string(width - filled, '.'), "] ", text);
  // Whole lines, each drawn over the last, since mpirun holds back a line until it ends.
  WriteLogLine(absl::StrCat(bar_is_last_line_ ? "\x1b[A" : "", "\r", line.substr(0, *columns_ - 1),
                            "\x1b[K\n"));
  bar_is_last_line_ = true;
}

}  // namespace weightlift
