// Streams, events and copies. A copy happens as late as CUDA allows.
#include <algorithm>
#include <chrono>
#include <thread>

#include "loader/device/stand_in/device_access.h"
#include "loader/device/stand_in/state.h"

namespace weightlift::stand_in {
namespace {

// A 2-D copy from host memory to a device, or back.
struct Copy {
  bool back = false;
  uint64_t from = 0;
  uint64_t from_pitch = 0;
  uint64_t to = 0;
  uint64_t to_pitch = 0;
  uint64_t row_bytes = 0;
  uint64_t rows = 1;

  // From the first byte to the last.
  Range source() const { return {from, (rows - 1) * from_pitch + row_bytes}; }
  Range target() const { return {to, (rows - 1) * to_pitch + row_bytes}; }
  Range on_host() const { return back ? target() : source(); }
  Range on_device() const { return back ? source() : target(); }
};

void Perform(State& state, const Copy& copy) {
  for (uint64_t row = 0; row < copy.rows; ++row) {
    const uint64_t from = copy.from + row * copy.from_pitch;
    const uint64_t to = copy.to + row * copy.to_pitch;
    if (copy.back) {
      ReadDevice(state, from, reinterpret_cast<std::byte*>(to), copy.row_bytes);
    } else {
      WriteDevice(state, to, reinterpret_cast<const std::byte*>(from), copy.row_bytes);
    }
  }
  Evict(state, copy.on_device().start, copy.on_device().bytes);
}

void Advance(State& state, Stream& stream, uint64_t copies) {
  for (; copies > 0; --copies, ++stream.finished) {
    stream.pending.front().perform(state);
    stream.pending.pop_front();
  }
}

uint64_t PendingBefore(const State& state, const Event& event) {
  const auto stream = state.streams.find(event.stream);
  if (stream == state.streams.end()) return 0;
  return event.position - std::min(event.position, stream->second.finished);
}

CUresult Enqueue(State& state, const Copy& copy, CUstream stream) {
  WL_PASS_ON(CheckStream(state, stream));
  Stream& queue = state.streams.at(stream);
  if (copy.rows == 0 || copy.row_bytes == 0) return CUDA_SUCCESS;
  const Range host = copy.on_host();
  WL_PASS_ON(
      CheckAccess(state, queue.device, copy.on_device().start, copy.on_device().bytes,
                  copy.back ? CU_MEM_ACCESS_FLAGS_PROT_READ : CU_MEM_ACCESS_FLAGS_PROT_READWRITE));
  const std::string side = copy.back ? "the target" : "the source";
  WL_REQUIRE(!Touches(state.reservations, host.start, host.bytes), side + " is device memory");

  const Operation operation = {.ranges = {copy.source(), copy.target()},
                               .perform = [copy](State& now) { Perform(now, copy); }};
  if (!Touches(state.registrations, host.start, host.bytes)) {
    // A driver may have finished with pageable memory by the time that it returns, but need not.
    if (copy.back) {
      state.slow_bytes_back += copy.rows * copy.row_bytes;
    } else {
      ++state.pageable_copies;
    }
    queue.pending.push_back(operation);
    return CUDA_SUCCESS;
  }
  const auto pinned = Holding(state.registrations, host.start, host.bytes);
  WL_REQUIRE(pinned != state.registrations.end(), side + " runs over its registration");
  WL_REQUIRE(pinned->second.portable || pinned->second.device == queue.device,
             side + " is pinned for another context only");
  queue.pending.push_back(operation);
  return CUDA_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return Call(__func__, [&](State& state) {
    WL_REQUIRE_CONTEXT(state);
    WL_REQUIRE(flags == CU_STREAM_NON_BLOCKING, "the stand-in has only non-blocking streams");
    *stream = reinterpret_cast<CUstream>(++state.last_handle);
    state.streams[*stream].device = ContextStack().back();
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamSynchronize(CUstream stream) {
  const auto body = [&](State& state) {
    WL_REQUIRE_HANDLE(state.streams, stream);
    WL_REQUIRE_SAFE_TO_WAIT(state);
    Advance(state, state.streams.at(stream), state.streams.at(stream).pending.size());
    return CUDA_SUCCESS;
  };
  // A stream that cannot be waited for has faulted: its copies are over, and never arrived.
  const auto abandon = [&](State& state) {
    if (!state.streams.contains(stream)) return;
    Stream& queue = state.streams.at(stream);
    queue.finished += queue.pending.size();
    queue.pending.clear();
  };
  return Call(__func__, body, abandon);
}

CUresult cuCtxSynchronize() {
  return Call(__func__, [&](State& state) {
    WL_REQUIRE_CONTEXT(state);
    if (state.settings.capturing) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    for (auto& [handle, stream] : state.streams) {
      if (stream.device == ContextStack().back()) Advance(state, stream, stream.pending.size());
    }
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamDestroy(CUstream stream) {
  return Call(__func__, [&](State& state) {
    WL_REQUIRE_HANDLE(state.streams, stream);
    WL_REQUIRE(state.streams.at(stream).pending.empty(), "copies are pending");
    state.streams.erase(stream);
    return CUDA_SUCCESS;
  });
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  return Call(__func__, [&](State& state) {
    WL_REQUIRE((flags & ~unsigned{CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING}) == 0,
               "the stand-in lacks this flag");
    WL_REQUIRE_CONTEXT(state);
    *event = reinterpret_cast<CUevent>(++state.last_handle);
    state.events[*event].device = ContextStack().back();
    return CUDA_SUCCESS;
  });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return Call(__func__, [&](State& state) {
    WL_REQUIRE_HANDLE(state.events, event);
    WL_REQUIRE_HANDLE(state.streams, stream);
    const Stream& queue = state.streams.at(stream);
    WL_REQUIRE_OR(state.events.at(event).device == queue.device, CUDA_ERROR_INVALID_HANDLE,
                  "the event and the stream belong to different contexts");
    state.events[event] = {.device = queue.device,
                           .stream = stream,
                           .position = queue.finished + queue.pending.size()};
    return CUDA_SUCCESS;
  });
}

CUresult cuEventQuery(CUevent event) {
  return Call(__func__, [&](State& state) {
    WL_REQUIRE_HANDLE(state.events, event);
    WL_REQUIRE_SAFE_TO_WAIT(state);
    Event& mark = state.events.at(event);
    WL_REQUIRE(mark.stream != nullptr, "the event was never recorded");
    const uint64_t copies = PendingBefore(state, mark);
    if (copies == 0) return CUDA_SUCCESS;
    // The first query moves nothing and each later one half of what is left, so polling ends soon.
    if (mark.queried) Advance(state, state.streams.at(mark.stream), (copies + 1) / 2);
    mark.queried = state.settings.wait_ms == 0;
    return CUDA_ERROR_NOT_READY;
  });
}

CUresult cuEventSynchronize(CUevent event) {
  std::chrono::milliseconds wait(0);
  const CUresult result = Call(__func__, [&](State& state) {
    wait = std::chrono::milliseconds(state.settings.wait_ms);
    WL_REQUIRE_HANDLE(state.events, event);
    WL_REQUIRE_SAFE_TO_WAIT(state);
    const Event& mark = state.events.at(event);
    WL_REQUIRE(mark.stream != nullptr, "the event was never recorded");
    const uint64_t copies = PendingBefore(state, mark);
    if (copies > 0) Advance(state, state.streams.at(mark.stream), copies);
    return CUDA_SUCCESS;
  });
  std::this_thread::sleep_for(wait);  // Without the lock, so that other threads go on.
  return result;
}

CUresult cuEventDestroy(CUevent event) {
  return Call(__func__, [&](State& state) {
    WL_REQUIRE_HANDLE(state.events, event);
    state.events.erase(event);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return Call(__func__, [&](State& state) {
    return Enqueue(state, {.from = reinterpret_cast<uint64_t>(from), .to = to, .row_bytes = bytes},
                   stream);
  });
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* copy, CUstream stream) {
  return Call(__func__, [&](State& state) {
    const bool back = copy->srcMemoryType == CU_MEMORYTYPE_DEVICE;
    WL_REQUIRE((back ? copy->dstMemoryType : copy->srcMemoryType) == CU_MEMORYTYPE_HOST,
               "one side must be host memory");
    WL_REQUIRE(back || copy->dstMemoryType == CU_MEMORYTYPE_DEVICE,
               "one side must be device memory");
    WL_REQUIRE(copy->srcPitch >= copy->srcXInBytes + copy->WidthInBytes,
               "the source pitch is less than the width");
    WL_REQUIRE(copy->dstPitch >= copy->dstXInBytes + copy->WidthInBytes,
               "the target pitch is less than the width");
    WL_REQUIRE(std::max(copy->srcPitch, copy->dstPitch) <= state.settings.max_pitch,
               "a pitch is over the maximum");
    const uint64_t from = back ? copy->srcDevice : reinterpret_cast<uint64_t>(copy->srcHost);
    const uint64_t to = back ? reinterpret_cast<uint64_t>(copy->dstHost) : copy->dstDevice;
    return Enqueue(state,
                   {.back = back,
                    .from = from + copy->srcY * copy->srcPitch + copy->srcXInBytes,
                    .from_pitch = copy->srcPitch,
                    .to = to + copy->dstY * copy->dstPitch + copy->dstXInBytes,
                    .to_pitch = copy->dstPitch,
                    .row_bytes = copy->WidthInBytes,
                    .rows = copy->Height},
                   stream);
  });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
  return Call(__func__, [&](State& state) {
    WL_PASS_ON(CheckStream(state, stream));
    WL_PASS_ON(
        CheckAccess(state, ContextStack().back(), to, bytes, CU_MEM_ACCESS_FLAGS_PROT_READWRITE));
    const auto fill = [to, value, bytes](State& now) {
      WriteDevice(now, to, std::vector(bytes, std::byte{value}).data(), bytes);
    };
    state.streams.at(stream).pending.push_back({.ranges = {{to, bytes}}, .perform = fill});
    return CUDA_SUCCESS;
  });
}

CUresult cuMemcpyDtoHAsync(void* into, CUdeviceptr from, size_t bytes, CUstream stream) {
  return Call(__func__, [&](State& state) {
    return Enqueue(
        state,
        {.back = true, .from = from, .to = reinterpret_cast<uint64_t>(into), .row_bytes = bytes},
        stream);
  });
}

// Runs on the default stream, so it waits for no copy on a non-blocking one.
CUresult cuMemcpyDtoH(void* into, CUdeviceptr from, size_t bytes) {
  return Call(__func__, [&](State& state) {
    WL_REQUIRE_CONTEXT(state);
    WL_REQUIRE_OR(!state.settings.capturing, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                  "the default stream would wait for one that is being captured");
    WL_PASS_ON(
        CheckAccess(state, ContextStack().back(), from, bytes, CU_MEM_ACCESS_FLAGS_PROT_READ));
    state.slow_bytes_back += bytes;
    ReadDevice(state, from, static_cast<std::byte*>(into), bytes);
    Evict(state, from, bytes);
    return CUDA_SUCCESS;
  });
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace weightlift::stand_in
