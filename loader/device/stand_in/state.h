// The state of the stand-in driver, a fake libcuda, and the wrapper around each of its functions.
#pragma once

#include <cuda.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "loader/device/stand_in/settings.h"
#include "loader/device/stand_in/video_memory.h"

namespace weightlift::stand_in {

inline constexpr uint64_t kPageBytes = 4096;

// A range mapped by cuMemMap, and each device's access to it.
struct Mapping {
  uint64_t bytes = 0;
  std::shared_ptr<VideoMemory> memory;
  std::map<CUdevice, CUmemAccess_flags> access;
};

// An address range from cuMemAddressReserve.
struct Reservation {
  uint64_t bytes = 0;
};

// A host range page-locked by cuMemHostRegister.
struct Registration {
  uint64_t bytes = 0;
  CUdevice device = 0;
  bool portable = false;
};

// A range of host or device addresses.
struct Range {
  uint64_t start = 0;
  uint64_t bytes = 0;
};

struct State;

// A copy, a fill or a launch that waits on a stream.
struct Operation {
  // All that it reads or writes, on the host or the device.
  std::vector<Range> ranges;
  // The kernel's module, if this is a launch.
  CUmodule module = nullptr;
  std::function<void(State&)> perform;
};

// A module loaded by cuModuleLoadData.
struct Module {
  CUdevice device = 0;
  std::string ptx;
};

// A CUDA stream: how many operations have finished, and those that have not run yet.
struct Stream {
  CUdevice device = 0;
  uint64_t finished = 0;
  std::deque<Operation> pending;
};

// A CUDA event: a position in a stream.
struct Event {
  CUdevice device = 0;
  // Null until it is recorded. It is reached once that stream's `finished` is at `position`.
  CUstream stream = nullptr;
  uint64_t position = 0;
  bool queried = false;
};

// The stand-in driver's whole state in this process. Call's lock guards it.
struct State {
  Settings settings = ReadSettings();
  bool initialised = false;
  // Once a context has faulted, or the driver has shut down, the error that calls repeat.
  std::map<CUdevice, CUresult> context_faults;
  bool shut_down = false;
  // Handles are never reused, so a stale one is always caught.
  uint64_t last_handle = 0;
  std::map<CUdevice, int> context_holds;
  std::map<CUmemGenericAllocationHandle, std::shared_ptr<VideoMemory>> handles;
  // These three are keyed by start address.
  std::map<uint64_t, Reservation> reservations;
  std::map<uint64_t, Mapping> mappings;
  std::map<uint64_t, Registration> registrations;
  std::map<CUstream, Stream> streams;
  std::map<CUevent, Event> events;
  std::map<CUmodule, Module> modules;
  std::map<CUfunction, CUmodule> functions;
  std::map<std::string, uint64_t> calls;
  uint64_t pageable_copies = 0;
  // Bytes read back that a real driver would not have copied asynchronously.
  uint64_t slow_bytes_back = 0;
  uint64_t rdma_allocations = 0;
};

// Runs `body` under the driver's one lock, unless this call is set to fail or the process or
// context is past making it. `symbol` is the caller's __func__. `on_fault` runs instead of `body`
// when a failure is injected.
CUresult Call(std::string_view symbol, const std::function<CUresult(State&)>& body,
              const std::function<void(State&)>& on_fault = nullptr);

// Reports a misuse of the function being called. Returns `result`.
CUresult Violation(CUresult result, std::string_view what);

// A thread's stack of current contexts, by device. It has no destructor, since a program may call
// the driver from an exit handler, and those run after the destructors of thread-local variables.
class DeviceStack {
 public:
  bool empty() const { return size_ == 0; }
  CUdevice back() const { return devices_.at(size_ - 1); }
  void Push(CUdevice device) { devices_.at(size_++) = device; }
  void Pop() { --size_; }

 private:
  std::array<CUdevice, 16> devices_{};
  size_t size_ = 0;
};

// The devices whose contexts this thread has pushed.
DeviceStack& ContextStack();

// This thread's stream capture mode.
CUstreamCaptureMode& CaptureMode();

inline bool IsDevice(const State& state, CUdevice device) {
  return device >= 0 && static_cast<size_t>(device) < state.settings.devices.size();
}

inline bool HasContext(State& state) {
  return !ContextStack().empty() && state.context_holds[ContextStack().back()] > 0;
}

inline bool Overlap(Range a, Range b) {
  return a.start < b.start + b.bytes && b.start < a.start + a.bytes;
}

inline bool AnyPending(const State& state, const std::function<bool(const Operation&)>& matches) {
  return std::ranges::any_of(state.streams, [&](const auto& stream) {
    return std::ranges::any_of(stream.second.pending, matches);
  });
}

// The entry of `ranges` that holds all of the given range, or end().
template <typename Ranges>
auto Holding(Ranges& ranges, uint64_t start, uint64_t bytes) {
  auto range = ranges.upper_bound(start);
  if (range == ranges.begin()) return ranges.end();
  --range;
  const uint64_t offset = start - range->first;
  const uint64_t size = range->second.bytes;
  return offset < size && bytes <= size - offset ? range : ranges.end();
}

template <typename Ranges>
bool Touches(const Ranges& ranges, uint64_t start, uint64_t bytes) {
  auto range = ranges.lower_bound(start + bytes);
  if (range == ranges.begin()) return false;
  --range;
  return Overlap({range->first, range->second.bytes}, {start, bytes});
}

}  // namespace weightlift::stand_in

#define WL_REQUIRE_OR(condition, result, what)                \
  do {                                                        \
    if (const bool wl_holds = (condition); !wl_holds) {       \
      return ::weightlift::stand_in::Violation(result, what); \
    }                                                         \
  } while (false)
#define WL_REQUIRE(condition, what) WL_REQUIRE_OR(condition, CUDA_ERROR_INVALID_VALUE, what)
#define WL_REQUIRE_DEVICE(state, device) \
  WL_REQUIRE_OR(IsDevice(state, device), CUDA_ERROR_INVALID_DEVICE, "no such device")
#define WL_REQUIRE_CONTEXT(state) \
  WL_REQUIRE_OR(HasContext(state), CUDA_ERROR_INVALID_CONTEXT, "no context is current")
#define WL_REQUIRE_SAFE_TO_WAIT(state)                                                         \
  WL_REQUIRE_OR(!(state).settings.capturing || CaptureMode() != CU_STREAM_CAPTURE_MODE_GLOBAL, \
                CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "another thread is capturing a graph")
#define WL_REQUIRE_HANDLE(handles, handle) \
  WL_REQUIRE_OR((handles).contains(handle), CUDA_ERROR_INVALID_HANDLE, "no such " #handle)
#define WL_PASS_ON(check)                                                                \
  do {                                                                                   \
    if (const CUresult wl_result = (check); wl_result != CUDA_SUCCESS) return wl_result; \
  } while (false)
