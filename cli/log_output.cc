#include "cli/log_output.h"

#include <poll.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

namespace weightlift {
namespace {

constexpr size_t kMaxQueuedLogBytes = 256 << 10;
constexpr std::chrono::milliseconds kFlushTimeout(1000);
constexpr std::chrono::milliseconds kFinalLineTimeout(5000);

int log_descriptor = STDERR_FILENO;
std::atomic<uint64_t> dropped_log_lines = 0;

bool WriteLogBytes(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(log_descriptor, bytes.data(), bytes.size());
    if (written >= 0) {
      bytes.remove_prefix(written);
    } else if (errno == EAGAIN) {  // Whoever shares it has made it non-blocking.
      pollfd room{.fd = log_descriptor, .events = POLLOUT};
      poll(&room, 1, -1);
    } else if (errno != EINTR) {
      return false;
    }
  }
  return true;
}

class LogQueue {
 public:
  explicit LogQueue(std::string (*describe_gap)(uint64_t)) : describe_gap_(describe_gap) {}

  void Push(std::string line, bool may_drop) {
    const std::scoped_lock lock(mutex_);
    if (may_drop && (gap_ > 0 || bytes_ >= kMaxQueuedLogBytes)) {
      ++gap_;
      ++dropped_log_lines;
      return;
    }
    CloseGap();
    Append(std::move(line));
  }

  // The reader gets its whole patience again.
  void RestartClock() { moved_at_ = std::chrono::steady_clock::now(); }

  void AwaitEmpty(std::chrono::milliseconds timeout) const {
    while (bytes_ > 0 && std::chrono::steady_clock::now() - moved_at_.load() < timeout) {
      poll(nullptr, 0, 1);
    }
  }

  [[noreturn]] void WriteForever() {
    pthread_setname_np(pthread_self(), "log");
    // A reader that goes away costs only the lines.
    sigset_t broken_pipe;
    sigemptyset(&broken_pipe);
    sigaddset(&broken_pipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &broken_pipe, nullptr);
    for (std::unique_lock lock(mutex_);;) {
      has_lines_.wait(lock, [&] { return !lines_.empty(); });
      const std::string line = std::move(lines_.front());
      lines_.pop_front();
      lock.unlock();
      if (!WriteLogBytes(line)) ++dropped_log_lines;
      RestartClock();
      lock.lock();
      if (lines_.empty()) CloseGap();
      bytes_ -= line.size();
    }
  }

 private:
  void CloseGap() {
    if (gap_ > 0) Append(describe_gap_(std::exchange(gap_, 0)));
  }

  void Append(std::string line) {
    if (bytes_ == 0) RestartClock();
    bytes_ += line.size();
    lines_.push_back(std::move(line));
    has_lines_.notify_one();
  }

  std::string (*const describe_gap_)(uint64_t);
  std::mutex mutex_;
  std::condition_variable has_lines_;
  std::deque<std::string> lines_;
  uint64_t gap_ = 0;  // Lines dropped since the last that was queued.
  // Of `lines_`, and of the line that is being written.
  std::atomic<size_t> bytes_ = 0;
  std::atomic<std::chrono::steady_clock::time_point> moved_at_;
};

// Never freed, since threads log until the process ends.
std::atomic<LogQueue*> log_queue = nullptr;

void AwaitReader(std::chrono::milliseconds timeout) {
  if (LogQueue* queue = log_queue) {
    queue->RestartClock();
    queue->AwaitEmpty(timeout);
  }
}

void Log(std::string line, bool may_drop) {
  if (LogQueue* queue = log_queue) return queue->Push(std::move(line), may_drop);
  static std::mutex whole_lines;
  const std::scoped_lock lock(whole_lines);
  WriteLogBytes(line);
}

}  // namespace

void SetLogDescriptor(int fd) { log_descriptor = fd; }

void StartLogThread(std::string (*describe_gap)(uint64_t lines)) {
  auto* queue = new LogQueue(describe_gap);
  try {
    std::thread([queue] { queue->WriteForever(); }).detach();
  } catch (const std::system_error&) {
    delete queue;  // Serving takes threads too, and its error must get out.
    return;
  }
  log_queue = queue;
  std::atexit([] { AwaitReader(kFlushTimeout); });
}

void WriteLogLine(std::string line) { Log(std::move(line), /*may_drop=*/true); }

void WriteFinalLogLine(std::string line) {
  Log(std::move(line), /*may_drop=*/false);
  AwaitReader(kFinalLineTimeout);
}

void WriteLogLastWords(std::string_view line) {
  AwaitReader(kFlushTimeout);
  pollfd room{.fd = log_descriptor, .events = POLLOUT};
  if (poll(&room, 1, static_cast<int>(kFinalLineTimeout.count())) != 0) WriteLogBytes(line);
}

void FlushLog() {
  if (const LogQueue* queue = log_queue) queue->AwaitEmpty(kFlushTimeout);
}

uint64_t DroppedLogLines() { return dropped_log_lines; }

}  // namespace weightlift
