#include "cli/json_log.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <mutex>
#include <string>
#include <thread>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/machine.h"
#include "base/text.h"
#include "cli/log_output.h"
#include "monitor/log_subject.h"

namespace weightlift {
namespace {

// A line that has not ended by then is logged as far as it goes.
constexpr int kUnfinishedLineMilliseconds = 100;
constexpr size_t kLongestStrayLine = 16 << 10;

struct JsonLog {
  // The real stderr. Descriptor 2 is a pipe, and `orphans` its other end.
  int out = STDERR_FILENO;
  int orphans = -1;
  // Some bytes have left the pipe, and have yet to be logged.
  std::atomic<bool> relaying = false;
  std::mutex mutex;  // For `worker`.
  std::string worker;
};

// Never freed, since threads log until the process ends.
JsonLog* json_log = nullptr;

std::string JsonString(std::string_view text) {
  // Printable leaves valid UTF-8 with no control characters.
  const std::string escaped =
      absl::StrReplaceAll(Printable(text), {{"\\", "\\\\"}, {"\"", "\\\""}});
  return absl::StrCat("\"", escaped, "\"");
}

// The start of a line, up to the value of its message.
std::array<char, 96> LineHead(LogLevel level) {
  constexpr std::array kLevels = {"info", "warning", "error"};
  timespec now{};
  clock_gettime(CLOCK_REALTIME, &now);
  tm utc{};
  std::array<char, 24> seconds{};
  std::strftime(seconds.data(), seconds.size(), "%FT%T", gmtime_r(&now.tv_sec, &utc));
  std::array<char, 96> head{};
  std::snprintf(head.data(), head.size(), R"({"time":"%s.%06dZ","level":"%s","message":)",
                seconds.data(), static_cast<int>(now.tv_nsec / 1000),
                kLevels[static_cast<size_t>(level)]);
  return head;
}

void RelayStrays() {
  const auto relay = [](std::string_view line) {
    line = absl::StripAsciiWhitespace(line);
    if (!line.empty()) WriteLogLine(JsonLogLine(LogLevel::kWarning, line));
  };
  std::string text;
  for (bool open = true; open; json_log->relaying = !text.empty()) {
    pollfd input{.fd = json_log->orphans, .events = POLLIN};
    const int ready = poll(&input, 1, text.empty() ? -1 : kUnfinishedLineMilliseconds);
    if (ready > 0) {
      json_log->relaying = true;
      std::array<char, 4096> bytes{};
      const ssize_t got = read(json_log->orphans, bytes.data(), bytes.size());
      if (got > 0) text.append(bytes.data(), got);
      open = got != 0;
    }
    for (size_t end = 0; (end = text.find('\n')) != std::string::npos; text.erase(0, end + 1)) {
      relay(std::string_view(text).substr(0, end));
    }
    if (ready == 0 || !open || text.size() > kLongestStrayLine) relay(std::exchange(text, {}));
  }
}

// For up to a second, and then as FlushLog. Safe in a signal handler.
void AwaitRelay() {
  for (int turn = 0; turn < 1000; ++turn) {
    int unread = 0;
    ioctl(json_log->orphans, FIONREAD, &unread);
    if (unread == 0 && !json_log->relaying) break;
    poll(nullptr, 0, 1);
  }
  FlushLog();
}

}  // namespace

void StartJsonLog() {
  json_log = new JsonLog{.worker = EnvironmentVariable("OMPI_COMM_WORLD_RANK")};
  std::array<int, 2> ends{};
  const int out = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  if (out < 0) return;
  json_log->out = out;
  SetLogDescriptor(out);
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return;
  json_log->orphans = ends[0];
  dup2(ends[1], STDERR_FILENO);
  close(ends[1]);
  std::thread(RelayStrays).detach();
  // A library's last words are those that matter most.
  std::atexit(AwaitRelay);
  struct sigaction action{};
  action.sa_handler = [](int signal) {
    AwaitRelay();
    raise(signal);
  };
  action.sa_flags = SA_RESETHAND;
  sigaction(SIGABRT, &action, nullptr);
}

bool HasJsonLog() { return json_log != nullptr; }

std::string JsonLogLine(LogLevel level, std::string_view message) {
  const LogSubject::Fields subject = LogSubject::Current();
  std::string line = absl::StrCat(LineHead(level).data(), JsonString(message));
  if (!subject.name.empty()) absl::StrAppend(&line, R"(,"name":)", JsonString(subject.name));
  if (subject.version != 0) absl::StrAppend(&line, R"(,"version":)", subject.version);
  const std::scoped_lock lock(json_log->mutex);
  const std::string_view worker = subject.worker.empty() ? json_log->worker : subject.worker;
  if (!worker.empty()) absl::StrAppend(&line, R"(,"worker":)", JsonString(worker));
  return line + "}\n";
}

void WriteJsonLastWords(const char* message) {
  std::array<char, 256> line{};
  std::snprintf(line.data(), line.size(), "%s\"%s\"}\n", LineHead(LogLevel::kError).data(),
                message);
  WriteLogLastWords(line.data());
}

void NameWorkerInLog(std::string_view id) {
  if (!HasJsonLog()) return;
  const std::scoped_lock lock(json_log->mutex);
  json_log->worker = id;
}

void ReturnStderr() {
  if (HasJsonLog()) dup2(json_log->out, STDERR_FILENO);
}

}  // namespace weightlift
