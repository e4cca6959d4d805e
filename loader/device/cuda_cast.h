// Casts on a GPU: the source is copied to scratch memory there, and a kernel converts it.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "loader/device/cuda_context.h"
#include "loader/device/device.h"

namespace weightlift {

// The cast kernel of one CUDA context, which outlives it. It is loaded on first use. Thread-safe.
class CudaCastKernel {
 public:
  explicit CudaCastKernel(CudaContext& context) : context_(context) {}
  CudaCastKernel(const CudaCastKernel&) = delete;
  CudaCastKernel& operator=(const CudaCastKernel&) = delete;
  ~CudaCastKernel();

  absl::StatusOr<CUfunction> Function();

 private:
  CudaContext& context_;
  std::mutex mutex_;
  CUmodule module_ = nullptr;
  CUfunction function_ = nullptr;
};

// The launcher of casts on one stream, which must be idle when this is destroyed. It takes no GPU
// resources before the first cast. For one thread at a time.
class CudaCaster {
 public:
  // Starts the copy of a plane that has no cast on that stream.
  using StartCopy = absl::FunctionRef<absl::Status(const CudaDriver&, const Plane&)>;

  CudaCaster(CudaContext& context, CudaCastKernel& kernel) : context_(context), kernel_(kernel) {}

  // See CopyQueue's methods of the same names. The plane has a cast and is not empty.
  absl::Status Put(const Plane& plane, CUstream stream, StartCopy start_copy);
  absl::StatusOr<std::optional<uint32_t>> Overflowed(CUstream stream);

 private:
  absl::Status Prepare(CUstream stream);
  absl::Status StartPiece(const CudaDriver& driver, const Plane& piece, CUstream stream,
                          StartCopy start_copy);

  CudaContext& context_;
  CudaCastKernel& kernel_;
  CUfunction function_ = nullptr;
  std::unique_ptr<Region> scratch_;
  // Where the overflow word is read to. It outlasts a copy that could not be waited for.
  uint64_t word_ = 0;
  // Whether the overflow word has been cleared since it was last read.
  bool watching_ = false;
};

}  // namespace weightlift
