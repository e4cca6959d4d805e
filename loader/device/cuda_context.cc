#include "loader/device/cuda_context.h"

#include "absl/log/log.h"
#include "absl/memory/memory.h"
#include "loader/base/status.h"

namespace weightlift {

absl::StatusOr<std::unique_ptr<CudaContext>> CudaContext::Retain(const CudaDriver& driver,
                                                                 CUdevice device,
                                                                 std::string name) {
  CUcontext context = nullptr;
  WL_RETURN_IF_ERROR(Annotate(WL_CUDA(driver, cuDevicePrimaryCtxRetain, &context, device), name));
  return absl::WrapUnique(new CudaContext(driver, device, context, std::move(name)));
}

CudaContext::~CudaContext() { Warn(WL_CUDA(driver_, cuDevicePrimaryCtxRelease, device_)); }

absl::Status CudaContext::Run(Calls calls) {
  const absl::Status status = WhileCurrent(calls);
  if (!status.ok()) has_failed_ = true;
  return Annotate(status, name_);
}

void CudaContext::CleanUp(Calls calls) { Warn(WhileCurrent(calls)); }

absl::Status CudaContext::WhileCurrent(Calls calls) {
  WL_RETURN_IF_ERROR(WL_CUDA(driver_, cuCtxPushCurrent, context_));
  absl::Status status = calls(driver_);
  CUcontext popped = nullptr;
  status.Update(WL_CUDA(driver_, cuCtxPopCurrent, &popped));
  return status;
}

void CudaContext::Warn(const absl::Status& status) {
  // After a fault on the GPU, every later call fails with the same error.
  if (!status.ok() && !has_failed_.exchange(true)) {
    LOG(WARNING) << name_ << ": while cleaning up, " << status.message();
  }
}

}  // namespace weightlift
