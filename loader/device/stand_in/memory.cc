// Device memory, its addresses, and pinned host memory.
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <set>
#include <utility>

#include "loader/device/stand_in/state.h"

namespace weightlift::stand_in {
namespace {

constexpr CUmemAllocationHandleType kDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

// Memory lives until its handle is released and its last mapping is gone.
uint64_t FreeBytes(const State& state, CUdevice device) {
  std::set<const VideoMemory*> live;
  for (const auto& [handle, memory] : state.handles) live.insert(memory.get());
  for (const auto& [start, mapping] : state.mappings) live.insert(mapping.memory.get());
  uint64_t free_bytes = state.settings.memory_bytes;
  for (const VideoMemory* memory : live) {
    if (memory->device() == device) free_bytes -= memory->bytes();
  }
  return free_bytes;
}

bool IsOnDevice(const State& state, const CUmemLocation& location) {
  return location.type == CU_MEM_LOCATION_TYPE_DEVICE && IsDevice(state, location.id);
}

bool IsDeviceMemory(const State& state, const CUmemAllocationProp& properties) {
  return properties.type == CU_MEM_ALLOCATION_TYPE_PINNED && IsOnDevice(state, properties.location);
}

// Whether the range consists of whole mappings, side by side.
bool IsWholeMappings(const State& state, uint64_t start, uint64_t bytes) {
  uint64_t next = start;
  while (next < start + bytes && state.mappings.contains(next)) {
    next += state.mappings.at(next).bytes;
  }
  return bytes > 0 && next == start + bytes;
}

bool IsInUse(const State& state, Range range) {
  return AnyPending(state, [&](const Operation& operation) {
    return std::ranges::any_of(operation.ranges, [&](Range used) { return Overlap(used, range); });
  });
}

bool IsHostMemory(const State& state, void* start, uint64_t bytes) {
  return msync(start, bytes, MS_ASYNC) == 0 &&
         !Touches(state.reservations, reinterpret_cast<uint64_t>(start), bytes);
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

CUresult cuMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  return Call(__func__, [&](State& state) {
    WL_REQUIRE_CONTEXT(state);
    *free_bytes = FreeBytes(state, ContextStack().back());
    *total_bytes = state.settings.memory_bytes;
    return CUDA_SUCCESS;
  });
}

CUresult cuMemGetAllocationGranularity(size_t* granularity, const CUmemAllocationProp* properties,
                                       CUmemAllocationGranularity_flags /*option*/) {
  return Call(__func__, [&](State& state) {
    WL_REQUIRE(IsDeviceMemory(state, *properties), "the properties name no device memory");
    *granularity = state.settings.granularity;
    return CUDA_SUCCESS;
  });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes,
                     const CUmemAllocationProp* properties, unsigned long long flags) {
  return Call(__func__, [&](State& state) {
    WL_REQUIRE(flags == 0, "flags must be 0");
    WL_REQUIRE(IsDeviceMemory(state, *properties), "the properties name no device memory");
    WL_REQUIRE(bytes > 0 && bytes % state.settings.granularity == 0,
               "the size is not a multiple of the granularity");
    const bool shareable = properties->requestedHandleTypes != CU_MEM_HANDLE_TYPE_NONE;
    WL_REQUIRE_OR(
        !shareable || (properties->requestedHandleTypes == kDescriptor && state.settings.can_share),
        CUDA_ERROR_NOT_SUPPORTED, "the device lacks this type of handle");
    const bool rdma = properties->allocFlags.gpuDirectRDMACapable != 0;
    WL_REQUIRE(!rdma || state.settings.can_rdma, "the device lacks the flag for RDMA");
    const CUdevice device = properties->location.id;
    if (bytes > FreeBytes(state, device)) return CUDA_ERROR_OUT_OF_MEMORY;
    if (rdma) ++state.rdma_allocations;
    *handle = ++state.last_handle;
    state.handles[*handle] = std::make_shared<VideoMemory>(
        device, VideoMemory::Label{state.settings.devices[device], bytes}, shareable);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemExportToShareableHandle(void* out, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
  return Call(__func__, [&](State& state) {
    WL_REQUIRE(flags == 0, "flags must be 0");
    WL_REQUIRE(state.handles.contains(handle), "no such handle");
    WL_REQUIRE(type == kDescriptor && state.handles.at(handle)->shareable(),
               "the memory was not created for this type of handle");
    const int fd = state.handles.at(handle)->Export();
    if (fd < 0) return CUDA_ERROR_OPERATING_SYSTEM;
    *static_cast<int*>(out) = fd;
    return CUDA_SUCCESS;
  });
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* value,
                                        CUmemAllocationHandleType type) {
  return Call(__func__, [&](State& state) {
    WL_REQUIRE_CONTEXT(state);
    WL_REQUIRE_OR(type == kDescriptor && state.settings.can_share, CUDA_ERROR_NOT_SUPPORTED,
                  "the device lacks this type of handle");
    const auto number = reinterpret_cast<intptr_t>(value);
    const int fd = std::in_range<int>(number) ? static_cast<int>(number) : -1;
    const std::optional<VideoMemory::Label> label = VideoMemory::ReadLabel(fd);
    WL_REQUIRE(label.has_value(), "not the descriptor of exported memory");
    // The importer may number the GPUs differently.
    const CUuuid& current = state.settings.devices[ContextStack().back()];
    WL_REQUIRE_OR(std::memcmp(&current, &label->uuid, sizeof(current)) == 0,
                  CUDA_ERROR_INVALID_DEVICE, "the memory is on another GPU than the context");
    *handle = ++state.last_handle;
    state.handles[*handle] = std::make_shared<VideoMemory>(ContextStack().back(), label->bytes, fd);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return Call(__func__, [&](State& state) {
    WL_REQUIRE(state.handles.erase(handle) == 1, "no such handle");
    return CUDA_SUCCESS;
  });
}

CUresult cuMemAddressReserve(CUdeviceptr* start, size_t bytes, size_t alignment,
                             CUdeviceptr /*hint*/, unsigned long long flags) {
  return Call(__func__, [&](State& state) {
    WL_REQUIRE(flags == 0, "flags must be 0");
    WL_REQUIRE(bytes > 0 && bytes % state.settings.granularity == 0,
               "the size is not a multiple of the granularity");
    WL_REQUIRE(alignment == 0 || std::has_single_bit(alignment), "the alignment is no power of 2");
    // Inaccessible pages: the host crashes on touching a device address, and can never be given it.
    const uint64_t unit = std::max<uint64_t>(alignment, state.settings.granularity);
    void* pages = mmap(nullptr, bytes + unit, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
    const auto first = reinterpret_cast<uint64_t>(pages);
    const uint64_t head = (unit - first % unit) % unit;
    if (head > 0) munmap(pages, head);
    munmap(static_cast<std::byte*>(pages) + head + bytes, unit - head);
    *start = first + head;
    state.reservations[*start] = {.bytes = bytes};
    return CUDA_SUCCESS;
  });
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t bytes) {
  return Call(__func__, [&](State& state) {
    WL_REQUIRE(state.reservations.contains(start) && state.reservations.at(start).bytes == bytes,
               "not the range that was reserved");
    WL_REQUIRE(!Touches(state.mappings, start, bytes), "the range is still mapped");
    state.reservations.erase(start);
    munmap(reinterpret_cast<void*>(start), bytes);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemMap(CUdeviceptr start, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
  return Call(__func__, [&](State& state) {
    WL_REQUIRE(flags == 0 && offset == 0, "flags and offset must be 0");
    WL_REQUIRE(state.handles.contains(handle), "no such handle");
    WL_REQUIRE(start % state.settings.granularity == 0,
               "the address is not a multiple of the granularity");
    WL_REQUIRE(bytes == state.handles.at(handle)->bytes(), "the size is not the allocation's");
    WL_REQUIRE(Holding(state.reservations, start, bytes) != state.reservations.end(),
               "the range is not within one reservation");
    WL_REQUIRE(!Touches(state.mappings, start, bytes), "the range is already mapped");
    state.mappings[start] = {.bytes = bytes, .memory = state.handles.at(handle)};
    return CUDA_SUCCESS;
  });
}

CUresult cuMemUnmap(CUdeviceptr start, size_t bytes) {
  return Call(__func__, [&](State& state) {
    WL_REQUIRE(state.mappings.contains(start) && state.mappings.at(start).bytes == bytes,
               "not the range that was mapped");
    WL_REQUIRE(!IsInUse(state, {start, bytes}), "a copy or launch that uses the range is pending");
    state.mappings.erase(start);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemSetAccess(CUdeviceptr start, size_t bytes, const CUmemAccessDesc* descriptions,
                        size_t count) {
  return Call(__func__, [&](State& state) {
    WL_REQUIRE(IsWholeMappings(state, start, bytes), "the range is not made of whole mappings");
    for (size_t i = 0; i < count; ++i) {
      const CUmemAccessDesc& access = descriptions[i];
      WL_REQUIRE(IsOnDevice(state, access.location), "the location is no device");
      for (uint64_t next = start; next < start + bytes; next += state.mappings.at(next).bytes) {
        Mapping& mapping = state.mappings.at(next);
        WL_REQUIRE_OR(state.settings.GroupOf(access.location.id) ==
                          state.settings.GroupOf(mapping.memory->device()),
                      CUDA_ERROR_INVALID_DEVICE, "that device cannot reach the memory");
        if (std::cmp_equal(access.location.id, state.settings.out_of_peers) &&
            access.location.id != mapping.memory->device()) {
          return CUDA_ERROR_TOO_MANY_PEERS;
        }
        mapping.access[access.location.id] = access.flags;
      }
    }
    return CUDA_SUCCESS;
  });
}

CUresult cuMemHostRegister(void* pointer, size_t bytes, unsigned flags) {
  return Call(__func__, [&](State& state) {
    const auto start = reinterpret_cast<uint64_t>(pointer);
    WL_REQUIRE_CONTEXT(state);
    WL_REQUIRE(flags == 0 || flags == CU_MEMHOSTREGISTER_PORTABLE, "the stand-in lacks this flag");
    WL_REQUIRE(bytes > 0 && start % kPageBytes == 0, "the range is empty or not page-aligned");
    WL_REQUIRE(IsHostMemory(state, pointer, bytes), "the range is not host memory");
    WL_REQUIRE_OR(!Touches(state.registrations, start, bytes),
                  CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, "the range is already registered");
    state.registrations[start] = {
        .bytes = bytes, .device = ContextStack().back(), .portable = flags != 0};
    return CUDA_SUCCESS;
  });
}

CUresult cuMemHostUnregister(void* pointer) {
  return Call(__func__, [&](State& state) {
    const auto start = reinterpret_cast<uint64_t>(pointer);
    WL_REQUIRE_CONTEXT(state);
    WL_REQUIRE_OR(state.registrations.contains(start), CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED,
                  "no registration starts here");
    const uint64_t bytes = state.registrations.at(start).bytes;
    WL_REQUIRE(!IsInUse(state, {start, bytes}), "a copy from the range is pending");
    WL_REQUIRE(IsHostMemory(state, pointer, bytes), "the memory was freed while registered");
    state.registrations.erase(start);
    return CUDA_SUCCESS;
  });
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace weightlift::stand_in
