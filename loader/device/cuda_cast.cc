#include "loader/device/cuda_cast.h"

#include <algorithm>

#include "base/status.h"
#include "base/units.h"
#include "loader/cast/kernel.h"
#include "loader/device/cuda_region.h"

namespace weightlift {
namespace {

// The scratch holds a piece of a plane, and then the overflow word: 0, or a label plus one.
constexpr uint64_t kPieceBytes = kCastScratchBytes - kPageBytes;

constexpr uint32_t kBlockThreads = 256;

}  // namespace

CudaCastKernel::~CudaCastKernel() {
  if (module_ == nullptr) return;
  context_.CleanUp(
      [&](const CudaDriver& driver) { return WL_CUDA(driver, cuModuleUnload, module_); });
}

absl::StatusOr<CUfunction> CudaCastKernel::Function() {
  const std::scoped_lock lock(mutex_);
  if (function_ != nullptr) return function_;
  WL_RETURN_IF_ERROR(context_.Run([&](const CudaDriver& driver) {
    if (module_ == nullptr) {
      CUmodule loaded = nullptr;
      WL_RETURN_IF_ERROR(Annotate(WL_CUDA(driver, cuModuleLoadData, &loaded, CastKernelPtx()),
                                  "compiling the kernel that casts"));
      module_ = loaded;
    }
    CUfunction function = nullptr;
    WL_RETURN_IF_ERROR(WL_CUDA(driver, cuModuleGetFunction, &function, module_, kCastKernelName));
    function_ = function;
    return absl::OkStatus();
  }));
  return function_;
}

absl::Status CudaCaster::Put(const Plane& plane, CUstream stream, StartCopy start_copy) {
  if (!watching_) WL_RETURN_IF_ERROR(Prepare(stream));
  // A piece is several whole rows, or part of one. The stream's order keeps each copy from
  // overwriting the scratch before the kernel ahead of it has finished.
  const uint64_t width = std::min(plane.row_bytes, kPieceBytes);
  const uint64_t height = kPieceBytes / width;
  return context_.Run([&](const CudaDriver& driver) {
    Plane piece = plane;
    for (uint64_t row = 0; row < plane.rows; row += height) {
      for (uint64_t offset = 0; offset < plane.row_bytes; offset += width) {
        piece.from = plane.from + row * plane.from_pitch + offset;
        piece.to = plane.to + row * plane.to_pitch + plane.cast.ResultBytes(offset);
        piece.row_bytes = std::min(width, plane.row_bytes - offset);
        piece.rows = std::min(height, plane.rows - row);
        WL_RETURN_IF_ERROR(StartPiece(driver, piece, stream, start_copy));
      }
    }
    return absl::OkStatus();
  });
}

absl::StatusOr<std::optional<uint32_t>> CudaCaster::Overflowed(CUstream stream) {
  if (!watching_) return std::nullopt;
  WL_RETURN_IF_ERROR(context_.Run([&](const CudaDriver& driver) {
    // cuMemcpyDtoH would wait for all of the program's work on the default stream.
    WL_RETURN_IF_ERROR(WL_CUDA(driver, cuMemcpyDtoHAsync, &word_, scratch_->address() + kPieceBytes,
                               sizeof(word_), stream));
    return WL_CUDA(driver, cuStreamSynchronize, stream);
  }));
  watching_ = false;
  if (word_ == 0) return std::nullopt;
  return static_cast<uint32_t>(word_ - 1);
}

absl::Status CudaCaster::Prepare(CUstream stream) {
  WL_ASSIGN_OR_RETURN(function_, kernel_.Function());
  if (scratch_ == nullptr) {
    WL_ASSIGN_OR_RETURN(scratch_, NewCudaScratch(context_, kCastScratchBytes));
  }
  WL_RETURN_IF_ERROR(context_.Run([&](const CudaDriver& driver) {
    return WL_CUDA(driver, cuMemsetD8Async, scratch_->address() + kPieceBytes, 0, sizeof(uint64_t),
                   stream);
  }));
  watching_ = true;
  return absl::OkStatus();
}

absl::Status CudaCaster::StartPiece(const CudaDriver& driver, const Plane& piece, CUstream stream,
                                    StartCopy start_copy) {
  WL_RETURN_IF_ERROR(start_copy(driver, {.from = piece.from,
                                         .from_pitch = piece.from_pitch,
                                         .to = scratch_->address(),
                                         .to_pitch = piece.row_bytes,
                                         .row_bytes = piece.row_bytes,
                                         .rows = piece.rows}));
  CastKernelArgs args = {.from = scratch_->address(),
                         .to = piece.to,
                         .to_pitch = piece.to_pitch,
                         .overflow = scratch_->address() + kPieceBytes,
                         .overflow_value = uint64_t{piece.label} + 1,
                         .row_elements = static_cast<uint32_t>(piece.row_bytes / piece.cast.unit()),
                         .rows = static_cast<uint32_t>(piece.rows),
                         .cast = piece.cast};
  void* parameter = &args;
  const uint32_t blocks = (args.rows * args.row_elements + kBlockThreads - 1) / kBlockThreads;
  return WL_CUDA(driver, cuLaunchKernel, function_, blocks, 1, 1, kBlockThreads, 1, 1,
                 /*sharedMemBytes=*/0, stream, &parameter, /*extra=*/nullptr);
}

}  // namespace weightlift
