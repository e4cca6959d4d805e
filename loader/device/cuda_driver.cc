#include "loader/device/cuda_driver.h"

#include <dlfcn.h>

#include "absl/base/no_destructor.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace weightlift {
namespace {

// Without the version, the name could find the toolkit's stub.
constexpr const char* kLibrary = "libcuda.so.1";

constexpr std::string_view kStickyCure = "; this process cannot use the GPU until it is restarted";

// Whether this is an error after which cuda.h says that the context cannot be used.
bool IsSticky(CUresult result) {
  switch (result) {
    case CUDA_ERROR_ASSERT:
    case CUDA_ERROR_CONTAINED:
    case CUDA_ERROR_EXTERNAL_DEVICE:
    case CUDA_ERROR_HARDWARE_STACK_ERROR:
    case CUDA_ERROR_ILLEGAL_ADDRESS:
    case CUDA_ERROR_ILLEGAL_INSTRUCTION:
    case CUDA_ERROR_INVALID_ADDRESS_SPACE:
    case CUDA_ERROR_INVALID_PC:
    case CUDA_ERROR_LAUNCH_FAILED:
    case CUDA_ERROR_LAUNCH_TIMEOUT:
    case CUDA_ERROR_MISALIGNED_ADDRESS:
    case CUDA_ERROR_MPS_CLIENT_TERMINATED:
    case CUDA_ERROR_TENSOR_MEMORY_LEAK:
      return true;
    default:
      return false;
  }
}

template <typename Function>
absl::Status Resolve(void* library, const char* symbol, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, symbol));
  if (function != nullptr) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("the NVIDIA driver lacks ", symbol, "; install one for CUDA 12 or later"));
}

absl::StatusOr<CudaDriver> OpenLibrary() {
  void* library = dlopen(kLibrary, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    const std::string_view why = dlerror();  // NOLINT(concurrency-mt-unsafe): per thread in glibc.
    // A library that was found but is unusable is reported under its full path.
    if (absl::StartsWith(why, kLibrary)) {
      return absl::NotFoundError(absl::StrCat("no NVIDIA driver (", why, ")"));
    }
    return absl::FailedPreconditionError(absl::StrCat("cannot load the NVIDIA driver: ", why));
  }
  CudaDriver driver;
  absl::Status status;
  // The second macro sees the name after cuda.h has versioned it.
#define WL_CUDA_TEXT(symbol) #symbol
#define WL_CUDA_RESOLVE(function) \
  status.Update(Resolve(library, WL_CUDA_TEXT(function), driver.function));
  WL_CUDA_FUNCTIONS(WL_CUDA_RESOLVE)
#undef WL_CUDA_RESOLVE
#undef WL_CUDA_TEXT
  WL_RETURN_IF_ERROR(status);
  return driver;
}

}  // namespace

absl::Status CudaDriver::Check(CUresult result, std::string_view function) const {
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  std::string message = absl::StrCat(function, " failed with ");
  const char* text = nullptr;
  if (cuGetErrorName(result, &text) == CUDA_SUCCESS) {
    absl::StrAppend(&message, text);
  } else {
    absl::StrAppend(&message, "CUDA error ", static_cast<int>(result));
  }
  if (cuGetErrorString(result, &text) == CUDA_SUCCESS) absl::StrAppend(&message, ": ", text);
  if (IsSticky(result)) absl::StrAppend(&message, kStickyCure);
  return result == CUDA_ERROR_OUT_OF_MEMORY ? absl::ResourceExhaustedError(message)
                                            : absl::InternalError(message);
}

bool IsStickyCudaError(const absl::Status& status) {
  return status.message().ends_with(kStickyCure);
}

absl::StatusOr<const CudaDriver*> LoadCudaDriver() {
  static const absl::NoDestructor<absl::StatusOr<CudaDriver>> loaded(OpenLibrary());
  WL_RETURN_IF_ERROR(loaded->status());
  const CudaDriver& driver = **loaded;

  const CUresult result = driver.cuInit(0);
  if (result == CUDA_ERROR_NO_DEVICE) {
    return absl::NotFoundError("the NVIDIA driver sees no GPU (is CUDA_VISIBLE_DEVICES set?)");
  }
  if (result == CUDA_ERROR_STUB_LIBRARY) {
    return absl::NotFoundError("no NVIDIA driver (libcuda.so.1 is the CUDA Toolkit's stub)");
  }
  const absl::Status status = driver.Check(result, "cuInit");
  if (result == CUDA_ERROR_NOT_INITIALIZED) {
    return absl::FailedPreconditionError(
        absl::StrCat("the NVIDIA driver does not start: ", status.message(),
                     "; if this process was forked from one that had used CUDA, spawn it instead"));
  }
  WL_RETURN_IF_ERROR(Annotate(status, "the NVIDIA driver does not start"));
  return &driver;
}

}  // namespace weightlift
