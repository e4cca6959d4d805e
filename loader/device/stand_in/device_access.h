// The device's side of copies and kernels.
#pragma once

#include <cuda.h>

#include <algorithm>
#include <cstdint>

#include "loader/device/stand_in/state.h"

namespace weightlift::stand_in {

// Whether the range lies in one reservation, all of it mapped and open to `device` as `needed`.
inline CUresult CheckAccess(State& state, CUdevice device, uint64_t start, uint64_t bytes,
                            CUmemAccess_flags needed) {
  WL_REQUIRE(Holding(state.reservations, start, bytes) != state.reservations.end(),
             "the device range is out of bounds");
  for (uint64_t next = start; next < start + bytes;) {
    const auto mapping = Holding(state.mappings, next, 1);
    WL_REQUIRE(mapping != state.mappings.end(), "the device range is not mapped");
    WL_REQUIRE(mapping->second.access[device] >= needed, "this device has no access to the range");
    next = mapping->first + mapping->second.bytes;
  }
  return CUDA_SUCCESS;
}

// Whether work may be put on the stream.
inline CUresult CheckStream(State& state, CUstream stream) {
  WL_REQUIRE_CONTEXT(state);
  WL_REQUIRE_HANDLE(state.streams, stream);
  WL_REQUIRE_OR(state.streams.at(stream).device == ContextStack().back(),
                CUDA_ERROR_INVALID_CONTEXT, "the stream belongs to another context");
  return CUDA_SUCCESS;
}

// Calls `visit(memory, offset in it, offset in the range, bytes)` for each part of a checked range.
template <typename Visit>
void ForEachPart(State& state, uint64_t start, uint64_t bytes, Visit visit) {
  for (uint64_t done = 0; done < bytes;) {
    const auto& [first, mapping] = *Holding(state.mappings, start + done, 1);
    const uint64_t offset = start + done - first;
    const uint64_t part = std::min(bytes - done, mapping.bytes - offset);
    visit(*mapping.memory, offset, done, part);
    done += part;
  }
}

inline void Evict(State& state, uint64_t start, uint64_t bytes) {
  ForEachPart(state, start, bytes,
              [](VideoMemory& memory, uint64_t, uint64_t, uint64_t) { memory.Evict(); });
}

inline void ReadDevice(State& state, uint64_t from, std::byte* into, uint64_t bytes) {
  ForEachPart(state, from, bytes,
              [&](VideoMemory& memory, uint64_t offset, uint64_t done, uint64_t part) {
                memory.Read(offset, into + done, part);
              });
}

inline void WriteDevice(State& state, uint64_t to, const std::byte* from, uint64_t bytes) {
  ForEachPart(state, to, bytes,
              [&](VideoMemory& memory, uint64_t offset, uint64_t done, uint64_t part) {
                memory.Write(offset, from + done, part);
              });
}

}  // namespace weightlift::stand_in
