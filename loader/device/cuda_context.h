#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "loader/device/cuda_driver.h"

namespace weightlift {

// A retained reference to one GPU's primary context, the one that torch and JAX use too.
// Thread-safe.
class CudaContext {
 public:
  using Calls = absl::FunctionRef<absl::Status(const CudaDriver&)>;

  // `name` starts every error.
  static absl::StatusOr<std::unique_ptr<CudaContext>> Retain(const CudaDriver& driver,
                                                             CUdevice device, std::string name);

  CudaContext(const CudaContext&) = delete;
  CudaContext& operator=(const CudaContext&) = delete;
  ~CudaContext();

  CUdevice device() const { return device_; }

  // Makes `calls` with this context current, then restores the thread's own. They may overlap the
  // program's capture of a CUDA graph, except for those that wait for the default stream or for
  // all.
  absl::Status Run(Calls calls);

  // Like Run, for destructors. A failure is logged, unless it likely follows from an earlier one,
  // or the driver has shut down because the process is ending.
  void CleanUp(Calls calls);

 private:
  CudaContext(const CudaDriver& driver, CUdevice device, CUcontext context, std::string name)
      : driver_(driver), device_(device), context_(context), name_(std::move(name)) {}

  absl::Status WhileCurrent(Calls calls);
  void Warn(const absl::Status& status);

  const CudaDriver& driver_;
  CUdevice device_;
  CUcontext context_;
  std::string name_;
  std::atomic<bool> muted_ = false;
};

}  // namespace weightlift
