#include "loader/device/cuda_context.h"

#include "absl/log/log.h"
#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace weightlift {
namespace {

// The driver's error for a context that the compute mode forbids does not tell the mode.
std::string_view ComputeModeCure(const CudaDriver& driver, CUdevice device) {
  int mode = CU_COMPUTEMODE_DEFAULT;
  if (driver.cuDeviceGetAttribute(&mode, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, device) !=
          CUDA_SUCCESS ||
      mode == CU_COMPUTEMODE_DEFAULT) {
    return "";
  }
  return mode == CU_COMPUTEMODE_PROHIBITED
             ? "; its compute mode admits no process, which nvidia-smi --compute-mode changes"
             : "; its compute mode admits one process at a time, which nvidia-smi --compute-mode "
               "changes";
}

}  // namespace

absl::StatusOr<std::unique_ptr<CudaContext>> CudaContext::Retain(const CudaDriver& driver,
                                                                 CUdevice device,
                                                                 std::string name) {
  CUcontext context = nullptr;
  const absl::Status status = WL_CUDA(driver, cuDevicePrimaryCtxRetain, &context, device);
  if (!status.ok()) {
    return absl::Status(
        status.code(), absl::StrCat(name, ": ", status.message(), ComputeModeCure(driver, device)));
  }
  return absl::WrapUnique(new CudaContext(driver, device, context, std::move(name)));
}

CudaContext::~CudaContext() { Warn(WL_CUDA(driver_, cuDevicePrimaryCtxRelease, device_)); }

absl::Status CudaContext::Run(Calls calls) {
  const absl::Status status = WhileCurrent(calls);
  if (IsStickyCudaError(status)) muted_ = true;
  return Annotate(status, name_);
}

void CudaContext::CleanUp(Calls calls) { Warn(WhileCurrent(calls)); }

absl::Status CudaContext::WhileCurrent(Calls calls) {
  WL_RETURN_IF_ERROR(WL_CUDA(driver_, cuCtxPushCurrent, context_));
  // In the default mode, waiting even for an event of our own fails while any thread captures a
  // graph, and spoils the capture.
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  const absl::Status relaxed = WL_CUDA(driver_, cuThreadExchangeStreamCaptureMode, &mode);
  absl::Status status = calls(driver_);
  status.Update(relaxed.ok() ? WL_CUDA(driver_, cuThreadExchangeStreamCaptureMode, &mode)
                             : relaxed);
  CUcontext popped = nullptr;
  status.Update(WL_CUDA(driver_, cuCtxPopCurrent, &popped));
  return status;
}

void CudaContext::Warn(const absl::Status& status) {
  CUcontext current = nullptr;
  if (status.ok() || driver_.cuCtxGetCurrent(&current) == CUDA_ERROR_DEINITIALIZED) return;
  if (!muted_.exchange(true)) LOG(WARNING) << name_ << ": while cleaning up, " << status.message();
}

}  // namespace weightlift
