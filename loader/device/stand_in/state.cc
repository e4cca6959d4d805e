#include "loader/device/stand_in/state.h"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <utility>

namespace weightlift::stand_in {
namespace {

std::mutex mutex;
// Made by the first call. A raw pointer, so that it outlasts the static destructors of the driver's
// users.
State* state = nullptr;
pid_t owner = 0;
// The process in which cuInit has succeeded, or 0.
std::atomic<pid_t> starter = 0;
thread_local std::string_view current_function;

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
  const bool could_free = state->context_faults.empty() && !state->shut_down;
  if (count > 0 && could_free) Log("leak: " + std::to_string(count) + " " + what);
}

// The error for a driver that has not been started in this process, or only in its parent.
CUresult NotStarted(std::string_view why) {
  // These two are how a program finds that out.
  const bool asks = current_function == "cuInit" || current_function == "cuCtxGetCurrent";
  return asks ? CUDA_ERROR_NOT_INITIALIZED : Violation(CUDA_ERROR_NOT_INITIALIZED, why);
}

// The fault of the current context, if it has one and the function being called works in it.
CUresult ContextFault() {
  if (ContextStack().empty()) return CUDA_SUCCESS;
  const auto fault = state->context_faults.find(ContextStack().back());
  if (fault == state->context_faults.end()) return CUDA_SUCCESS;
  for (const char* prefix : {"cuCtxSync", "cuEvent", "cuLaunch", "cuMem", "cuModule", "cuStream"}) {
    if (current_function.starts_with(prefix)) return fault->second;
  }
  return CUDA_SUCCESS;
}

CUresult Inject(const Fault& fault) {
  Log("injected: " + fault.function);
  if (fault.result == CUDA_ERROR_DEINITIALIZED) state->shut_down = true;
  if (fault.result == CUDA_ERROR_ILLEGAL_ADDRESS && !ContextStack().empty()) {
    state->context_faults[ContextStack().back()] = fault.result;
  }
  return fault.result;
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
  if (state->slow_bytes_back > 0) Log("slow-back: " + std::to_string(state->slow_bytes_back));
  if (state->rdma_allocations > 0) Log("rdma: " + std::to_string(state->rdma_allocations));
  starter = 0;
  delete std::exchange(state, nullptr);
}

}  // namespace

CUresult Call(std::string_view symbol, const std::function<CUresult(State&)>& body,
              const std::function<void(State&)>& on_fault) {
  current_function = symbol.substr(0, symbol.find("_v"));
  const bool describes = current_function.starts_with("cuGetError");
  if (const pid_t started = starter; started != 0 && started != getpid()) {
    // Without the lock, which another thread may have held at the fork.
    return describes ? body(*state) : NotStarted("this process was forked after cuInit");
  }
  const std::scoped_lock lock(mutex);
  if (state == nullptr) {
    state = new State;
    owner = getpid();
  }
  const uint64_t call = ++state->calls[std::string(current_function)];
  const Fault& fault = state->settings.fault;
  if (fault.function == current_function && (fault.call == 0 || fault.call == call)) {
    if (on_fault) on_fault(*state);
    return Inject(fault);
  }
  if (describes) return body(*state);
  if (state->shut_down) return CUDA_ERROR_DEINITIALIZED;
  if (!state->initialised && current_function != "cuInit") {
    return NotStarted("cuInit has not succeeded");
  }
  WL_PASS_ON(ContextFault());
  const CUresult result = body(*state);
  if (state->initialised && starter == 0) starter = getpid();
  // The call may have run a kernel that faulted.
  return result == CUDA_SUCCESS ? ContextFault() : result;
}

CUresult Violation(CUresult result, std::string_view what) {
  const std::string line = "violation: " + std::string(current_function) + ": " + std::string(what);
  std::fprintf(stderr, "stand-in CUDA driver: %s\n", line.c_str());
  Log(line);
  return result;
}

DeviceStack& ContextStack() {
  thread_local DeviceStack stack;
  return stack;
}

CUstreamCaptureMode& CaptureMode() {
  thread_local CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  return mode;
}

// Does what the end of the process would. The next call reads the settings again.
extern "C" void RestartStandIn() {
  Finish();
  ContextStack() = {};
  CaptureMode() = CU_STREAM_CAPTURE_MODE_GLOBAL;
}

}  // namespace weightlift::stand_in
