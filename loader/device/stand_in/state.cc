#include "loader/device/stand_in/state.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <utility>

namespace weightlift::stand_in {
namespace {

std::mutex mutex;
// Made by the first call. Plain, so that it outlasts the static destructors of the driver's users.
State* state = nullptr;
pid_t owner = 0;
std::string_view current_function;

// One write a line, since several processes may share the file.
void Log(std::string line) {
  if (state->settings.log_path.empty()) return;
  line += '\n';
  const int fd =
      open(state->settings.log_path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
  if (fd < 0 || std::cmp_not_equal(write(fd, line.data(), line.size()), line.size())) {
    std::perror("stand-in CUDA driver: cannot write STAND_IN_CUDA_LOG");
    std::abort();
  }
  close(fd);
}

void LogLeak(uint64_t count, const char* what) {
  if (count > 0) Log("leak: " + std::to_string(count) + " " + what);
}

__attribute__((destructor)) void Finish() {
  // A forked child answers for nothing of its parent's, and may have inherited a held lock.
  if (getpid() != owner) return;
  const std::scoped_lock lock(mutex);
  if (state == nullptr) return;
  uint64_t holds = 0;
  for (const auto& [device, count] : state->context_holds) holds += count;
  LogLeak(holds, "context holds");
  LogLeak(state->handles.size(), "memory handles");
  LogLeak(state->reservations.size(), "address reservations");
  LogLeak(state->mappings.size(), "mappings");
  LogLeak(state->registrations.size(), "host registrations");
  LogLeak(state->streams.size(), "streams");
  LogLeak(state->events.size(), "events");
  LogLeak(state->modules.size(), "modules");
  for (const auto& [function, count] : state->calls) {
    Log("calls: " + function + " " + std::to_string(count));
  }
  if (state->pageable_copies > 0) Log("pageable: " + std::to_string(state->pageable_copies));
  delete std::exchange(state, nullptr);
}

}  // namespace

CUresult Call(std::string_view symbol, const std::function<CUresult(State&)>& body,
              const std::function<void(State&)>& on_fault) {
  const std::scoped_lock lock(mutex);
  if (state == nullptr) {
    state = new State;
    owner = getpid();
  }
  current_function = symbol.substr(0, symbol.find("_v"));
  const uint64_t call = ++state->calls[std::string(current_function)];
  const Fault& fault = state->settings.fault;
  if (fault.function == current_function && (fault.call == 0 || fault.call == call)) {
    Log("injected: " + fault.function);
    if (on_fault) on_fault(*state);
    return fault.result;
  }
  WL_REQUIRE_OR(state->initialised || current_function == "cuInit" ||
                    current_function.starts_with("cuGetError"),
                CUDA_ERROR_NOT_INITIALIZED, "cuInit has not succeeded");
  return body(*state);
}

CUresult Violation(CUresult result, std::string_view what) {
  const std::string line = "violation: " + std::string(current_function) + ": " + std::string(what);
  std::fprintf(stderr, "stand-in CUDA driver: %s\n", line.c_str());
  Log(line);
  return result;
}

std::vector<CUdevice>& ContextStack() {
  thread_local std::vector<CUdevice> stack;
  return stack;
}

// Does what the end of the process would. The next call reads the settings again.
extern "C" void RestartStandIn() {
  Finish();
  ContextStack().clear();
}

}  // namespace weightlift::stand_in
