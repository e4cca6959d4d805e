// Start-up, errors, devices and contexts.
#include <algorithm>
#include <array>
#include <cstdio>
#include <utility>

#include "loader/device/stand_in/state.h"

namespace weightlift::stand_in {
namespace {

struct ErrorText {
  CUresult result;
  const char* name;
  const char* meaning;
};

#define WL_ERROR(result, meaning) \
  ErrorText { result, #result, meaning }
constexpr std::array kErrors = {
    WL_ERROR(CUDA_SUCCESS, "no error"),
    WL_ERROR(CUDA_ERROR_INVALID_VALUE, "invalid argument"),
    WL_ERROR(CUDA_ERROR_OUT_OF_MEMORY, "out of memory"),
    WL_ERROR(CUDA_ERROR_NOT_INITIALIZED, "not initialised"),
    WL_ERROR(CUDA_ERROR_DEINITIALIZED, "shutting down"),
    WL_ERROR(CUDA_ERROR_DEVICE_UNAVAILABLE, "the device is busy"),
    WL_ERROR(CUDA_ERROR_NO_DEVICE, "no device"),
    WL_ERROR(CUDA_ERROR_INVALID_DEVICE, "invalid device"),
    WL_ERROR(CUDA_ERROR_INVALID_CONTEXT, "invalid context"),
    WL_ERROR(CUDA_ERROR_ECC_UNCORRECTABLE, "uncorrectable memory error"),
    WL_ERROR(CUDA_ERROR_INVALID_PTX, "the PTX does not compile"),
    WL_ERROR(CUDA_ERROR_OPERATING_SYSTEM, "a system call failed"),
    WL_ERROR(CUDA_ERROR_INVALID_HANDLE, "invalid handle"),
    WL_ERROR(CUDA_ERROR_NOT_FOUND, "no such symbol"),
    WL_ERROR(CUDA_ERROR_NOT_READY, "not ready"),
    WL_ERROR(CUDA_ERROR_ILLEGAL_ADDRESS, "illegal address"),
    WL_ERROR(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, "already registered"),
    WL_ERROR(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, "not registered"),
    WL_ERROR(CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned address"),
    WL_ERROR(CUDA_ERROR_NOT_PERMITTED, "not permitted"),
    WL_ERROR(CUDA_ERROR_NOT_SUPPORTED, "not supported"),
    WL_ERROR(CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, "the library and the kernel module differ"),
    WL_ERROR(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "not permitted during a capture"),
    WL_ERROR(CUDA_ERROR_UNKNOWN, "unknown error"),
};
#undef WL_ERROR

CUresult Describe(CUresult result, const char* ErrorText::* field, const char** text) {
  const auto* error = std::ranges::find(kErrors, result, &ErrorText::result);
  *text = error == kErrors.end() ? nullptr : error->*field;
  return *text == nullptr ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUcontext ContextOf(CUdevice device) {
  return reinterpret_cast<CUcontext>(static_cast<intptr_t>(device) + 1);
}

CUdevice DeviceOf(CUcontext context) {
  return static_cast<CUdevice>(reinterpret_cast<intptr_t>(context) - 1);
}

// Whether any object exists that would be destroyed with the device's context.
bool HasBelongings(const State& state, CUdevice device) {
  const auto any = [&](const auto& things) {
    return std::ranges::any_of(things,
                               [&](const auto& one) { return one.second.device == device; });
  };
  return any(state.streams) || any(state.events) || any(state.modules) || any(state.registrations);
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

CUresult cuGetErrorName(CUresult result, const char** text) {
  return Call(__func__, [&](State&) { return Describe(result, &ErrorText::name, text); });
}

CUresult cuGetErrorString(CUresult result, const char** text) {
  return Call(__func__, [&](State&) { return Describe(result, &ErrorText::meaning, text); });
}

CUresult cuInit(unsigned flags) {
  return Call(__func__, [&](State& state) {
    WL_REQUIRE(flags == 0, "flags must be 0");
    state.initialised = !state.settings.devices.empty();
    return state.initialised ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
  });
}

CUresult cuDeviceGetCount(int* count) {
  return Call(__func__, [&](State& state) {
    *count = static_cast<int>(state.settings.devices.size());
    return CUDA_SUCCESS;
  });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return Call(__func__, [&](State& state) {
    WL_REQUIRE_DEVICE(state, ordinal);
    *device = ordinal;
    return CUDA_SUCCESS;
  });
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  return Call(__func__, [&](State& state) {
    WL_REQUIRE_DEVICE(state, device);
    WL_REQUIRE(length > 0, "no room for the name");
    std::snprintf(name, length, "Stand-in GPU");
    return CUDA_SUCCESS;
  });
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  return Call(__func__, [&](State& state) {
    WL_REQUIRE_DEVICE(state, device);
    *uuid = state.settings.devices[device];
    return CUDA_SUCCESS;
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return Call(__func__, [&](State& state) {
    WL_REQUIRE_DEVICE(state, device);
    switch (attribute) {
      case CU_DEVICE_ATTRIBUTE_MAX_PITCH:
        *value = static_cast<int>(state.settings.max_pitch);
        return CUDA_SUCCESS;
      case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
        *value = 1;
        return CUDA_SUCCESS;
      case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
        *value = state.settings.can_share ? 1 : 0;
        return CUDA_SUCCESS;
      case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
        *value = state.settings.can_rdma ? 1 : 0;
        return CUDA_SUCCESS;
      case CU_DEVICE_ATTRIBUTE_COMPUTE_MODE:
        *value = state.settings.compute_mode;
        return CUDA_SUCCESS;
      case CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID:
        *value = state.settings.GroupOf(device);
        return CUDA_SUCCESS;
      default:
        return Violation(CUDA_ERROR_INVALID_VALUE, "the stand-in lacks this attribute");
    }
  });
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  return Call(__func__, [&](State& state) {
    WL_REQUIRE_DEVICE(state, device);
    WL_REQUIRE_DEVICE(state, peer);
    *can = device != peer && state.settings.GroupOf(device) == state.settings.GroupOf(peer) ? 1 : 0;
    return CUDA_SUCCESS;
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return Call(__func__, [&](State& state) {
    WL_REQUIRE_DEVICE(state, device);
    const CUcomputemode mode = state.settings.compute_mode;
    if (mode == CU_COMPUTEMODE_PROHIBITED) return CUDA_ERROR_UNKNOWN;
    if (mode == CU_COMPUTEMODE_EXCLUSIVE_PROCESS) return CUDA_ERROR_DEVICE_UNAVAILABLE;
    ++state.context_holds[device];
    *context = ContextOf(device);
    return CUDA_SUCCESS;
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return Call(__func__, [&](State& state) {
    WL_REQUIRE_DEVICE(state, device);
    WL_REQUIRE_OR(state.context_holds[device] > 0, CUDA_ERROR_INVALID_CONTEXT,
                  "the context is not retained");
    WL_REQUIRE(state.context_holds[device] > 1 || !HasBelongings(state, device) ||
                   state.context_faults.contains(device),
               "the last release would destroy streams, events, modules or registrations");
    --state.context_holds[device];
    return CUDA_SUCCESS;
  });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return Call(__func__, [&](State&) {
    *context = ContextStack().empty() ? nullptr : ContextOf(ContextStack().back());
    return CUDA_SUCCESS;
  });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return Call(__func__, [&](State& state) {
    WL_REQUIRE_CONTEXT(state);
    *device = ContextStack().back();
    return CUDA_SUCCESS;
  });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return Call(__func__, [&](State& state) {
    WL_REQUIRE_OR(state.context_holds[DeviceOf(context)] > 0, CUDA_ERROR_INVALID_CONTEXT,
                  "the context is not retained");
    ContextStack().Push(DeviceOf(context));
    return CUDA_SUCCESS;
  });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return Call(__func__, [&](State&) {
    WL_REQUIRE_OR(!ContextStack().empty(), CUDA_ERROR_INVALID_CONTEXT, "no context is current");
    if (context != nullptr) *context = ContextOf(ContextStack().back());
    ContextStack().Pop();
    return CUDA_SUCCESS;
  });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return Call(__func__, [&](State&) {
    std::swap(*mode, CaptureMode());
    return CUDA_SUCCESS;
  });
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace weightlift::stand_in
