// The CUDA driver API, loaded at run time so that one binary serves machines with and without it.
#pragma once

#include <cuda.h>

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

// cuda.h maps some of these names to versioned ones, such as cuMemGetInfo_v2, and those are what is
// looked up. Every driver since CUDA 11.4 exports them all.
#define WL_CUDA_FUNCTIONS(X)        \
  X(cuCtxGetCurrent)                \
  X(cuCtxGetDevice)                 \
  X(cuCtxPopCurrent)                \
  X(cuCtxPushCurrent)               \
  X(cuCtxSynchronize)               \
  X(cuDeviceCanAccessPeer)          \
  X(cuDeviceGet)                    \
  X(cuDeviceGetAttribute)           \
  X(cuDeviceGetCount)               \
  X(cuDeviceGetName)                \
  X(cuDeviceGetUuid)                \
  X(cuDevicePrimaryCtxRelease)      \
  X(cuDevicePrimaryCtxRetain)       \
  X(cuEventCreate)                  \
  X(cuEventDestroy)                 \
  X(cuEventQuery)                   \
  X(cuEventRecord)                  \
  X(cuEventSynchronize)             \
  X(cuGetErrorName)                 \
  X(cuGetErrorString)               \
  X(cuInit)                         \
  X(cuLaunchKernel)                 \
  X(cuMemAddressFree)               \
  X(cuMemAddressReserve)            \
  X(cuMemCreate)                    \
  X(cuMemExportToShareableHandle)   \
  X(cuMemGetAllocationGranularity)  \
  X(cuMemGetInfo)                   \
  X(cuMemHostRegister)              \
  X(cuMemHostUnregister)            \
  X(cuMemImportFromShareableHandle) \
  X(cuMemMap)                       \
  X(cuMemRelease)                   \
  X(cuMemSetAccess)                 \
  X(cuMemUnmap)                     \
  X(cuMemcpy2DAsync)                \
  X(cuMemcpyDtoH)                   \
  X(cuMemcpyDtoHAsync)              \
  X(cuMemcpyHtoDAsync)              \
  X(cuMemsetD8Async)                \
  X(cuModuleGetFunction)            \
  X(cuModuleLoadData)               \
  X(cuModuleUnload)                 \
  X(cuStreamCreate)                 \
  X(cuStreamDestroy)                \
  X(cuStreamSynchronize)            \
  X(cuThreadExchangeStreamCaptureMode)

// Calls a function of `driver` and gives an absl::Status that names it.
#define WL_CUDA(driver, function, ...) (driver).Check((driver).function(__VA_ARGS__), #function)

namespace weightlift {

// A table of the CUDA driver's entry points.
struct CudaDriver {
  // NOLINTNEXTLINE(bugprone-macro-parentheses): `function` is a name being declared.
#define WL_CUDA_POINTER(function) decltype(&::function) function = nullptr;
  WL_CUDA_FUNCTIONS(WL_CUDA_POINTER)  // NOLINT(readability-identifier-naming): as in CUDA.
#undef WL_CUDA_POINTER

  // `result` as a status: RESOURCE_EXHAUSTED for lack of memory, and INTERNAL for any other
  // failure.
  absl::Status Check(CUresult result, std::string_view function) const;
};

// Whether Check gave `status` for a fault that all later calls in the context repeat.
bool IsStickyCudaError(const absl::Status& status);

// Loads and initialises the driver, which then stays for the life of the process. NOT_FOUND if
// there is no driver or no GPU; any other error means a driver that does not work.
absl::StatusOr<const CudaDriver*> LoadCudaDriver();

}  // namespace weightlift
