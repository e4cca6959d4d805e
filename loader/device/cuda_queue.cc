#include "loader/device/cuda_queue.h"

#include <algorithm>
#include <deque>
#include <vector>

#include "absl/log/check.h"
#include "base/status.h"

namespace weightlift {
namespace {

// A CopyQueue on one CUDA stream, with a CUDA event for each pending ticket.
class CudaQueue final : public CopyQueue {
 public:
  CudaQueue(CudaContext& context, CudaCastKernel& kernel, uint64_t max_pitch)
      : context_(context), caster_(context, kernel), max_pitch_(max_pitch) {}
  CudaQueue(const CudaQueue&) = delete;
  CudaQueue& operator=(const CudaQueue&) = delete;

  ~CudaQueue() override {
    if (stream_ == nullptr) return;
    context_.CleanUp([&](const CudaDriver& driver) {
      // Destroying a stream does not wait for it.
      absl::Status status = WL_CUDA(driver, cuStreamSynchronize, stream_);
      Retire(marks_.size());
      for (CUevent event : spare_events_) status.Update(WL_CUDA(driver, cuEventDestroy, event));
      status.Update(WL_CUDA(driver, cuStreamDestroy, stream_));
      return status;
    });
  }

  absl::Status Open() {
    return context_.Run([&](const CudaDriver& driver) {
      CUstream stream = nullptr;
      WL_RETURN_IF_ERROR(WL_CUDA(driver, cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING));
      stream_ = stream;
      return absl::OkStatus();
    });
  }

  absl::Status Put(const Plane& plane) override {
    if (plane.rows == 0 || plane.row_bytes == 0) return absl::OkStatus();
    if (!plane.cast.none()) {
      return caster_.Put(plane, stream_, [&](const CudaDriver& driver, const Plane& piece) {
        return StartCopy(driver, piece);
      });
    }
    return context_.Run([&](const CudaDriver& driver) { return StartCopy(driver, plane); });
  }

  absl::Status Get(const Readback& readback) override {
    if (readback.rows == 0 || readback.row_bytes == 0) return absl::OkStatus();
    return context_.Run([&](const CudaDriver& driver) {
      return Start(driver, {.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                            .srcDevice = readback.from,
                            .srcPitch = readback.from_pitch,
                            .dstMemoryType = CU_MEMORYTYPE_HOST,
                            .dstHost = readback.to,
                            .dstPitch = readback.to_pitch,
                            .WidthInBytes = readback.row_bytes,
                            .Height = readback.rows});
    });
  }

  absl::StatusOr<Ticket> Mark() override {
    WL_RETURN_IF_ERROR(context_.Run([&](const CudaDriver& driver) {
      if (spare_events_.empty()) {
        // A blocking event lets its waiter sleep, which leaves the core to the readers.
        CUevent event = nullptr;
        WL_RETURN_IF_ERROR(WL_CUDA(driver, cuEventCreate, &event,
                                   CU_EVENT_DISABLE_TIMING | CU_EVENT_BLOCKING_SYNC));
        spare_events_.push_back(event);
      }
      WL_RETURN_IF_ERROR(WL_CUDA(driver, cuEventRecord, spare_events_.back(), stream_));
      marks_.push_back(spare_events_.back());
      spare_events_.pop_back();
      return absl::OkStatus();
    }));
    return done_ + marks_.size();
  }

  absl::StatusOr<bool> IsDone(Ticket ticket) override {
    if (ticket <= done_) return true;
    WL_RETURN_IF_ERROR(context_.Run([&](const CudaDriver& driver) {
      const CUresult result = driver.cuEventQuery(EventOf(ticket));
      if (result == CUDA_ERROR_NOT_READY) return absl::OkStatus();
      if (result == CUDA_SUCCESS) Retire(ticket - done_);
      return driver.Check(result, "cuEventQuery");
    }));
    return ticket <= done_;
  }

  absl::Status Wait(Ticket ticket) override {
    if (ticket <= done_) return absl::OkStatus();
    return context_.Run([&](const CudaDriver& driver) {
      WL_RETURN_IF_ERROR(WL_CUDA(driver, cuEventSynchronize, EventOf(ticket)));
      Retire(ticket - done_);
      return absl::OkStatus();
    });
  }

  absl::StatusOr<std::optional<uint32_t>> Overflowed() override {
    return caster_.Overflowed(stream_);
  }

 private:
  absl::Status StartCopy(const CudaDriver& driver, const Plane& plane) {
    return Start(driver, {.srcMemoryType = CU_MEMORYTYPE_HOST,
                          .srcHost = plane.from,
                          .srcPitch = plane.from_pitch,
                          .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                          .dstDevice = plane.to,
                          .dstPitch = plane.to_pitch,
                          .WidthInBytes = plane.row_bytes,
                          .Height = plane.rows});
  }

  // Starts a 2-D copy to or from the GPU.
  absl::Status Start(const CudaDriver& driver, const CUDA_MEMCPY2D& copy) {
    const uint64_t width = copy.WidthInBytes;
    if (copy.Height == 1 || (copy.srcPitch == width && copy.dstPitch == width)) {
      return StartRun(driver, copy, /*row=*/0, copy.Height * width);
    }
    if (std::max(copy.srcPitch, copy.dstPitch) <= max_pitch_) {
      return WL_CUDA(driver, cuMemcpy2DAsync, &copy, stream_);
    }
    // The limit is about 2 GiB, so rows this far apart are few.
    for (uint64_t row = 0; row < copy.Height; ++row) {
      WL_RETURN_IF_ERROR(StartRun(driver, copy, row, width));
    }
    return absl::OkStatus();
  }

  // Starts a contiguous copy of `bytes` from the start of one row of `copy`.
  absl::Status StartRun(const CudaDriver& driver, const CUDA_MEMCPY2D& copy, uint64_t row,
                        uint64_t bytes) {
    const uint64_t from = row * copy.srcPitch;
    const uint64_t to = row * copy.dstPitch;
    if (copy.srcMemoryType == CU_MEMORYTYPE_HOST) {
      return WL_CUDA(driver, cuMemcpyHtoDAsync, copy.dstDevice + to,
                     static_cast<const std::byte*>(copy.srcHost) + from, bytes, stream_);
    }
    return WL_CUDA(driver, cuMemcpyDtoHAsync, static_cast<std::byte*>(copy.dstHost) + to,
                   copy.srcDevice + from, bytes, stream_);
  }

  CUevent EventOf(Ticket ticket) const {
    CHECK_LE(ticket - done_, marks_.size()) << "not a ticket of this queue";
    return marks_[ticket - done_ - 1];
  }

  // Takes the oldest `count` marks as done and keeps their events for later ones.
  void Retire(uint64_t count) {
    for (; count > 0; --count, ++done_) {
      spare_events_.push_back(marks_.front());
      marks_.pop_front();
    }
  }

  CudaContext& context_;
  CudaCaster caster_;
  uint64_t max_pitch_;
  CUstream stream_ = nullptr;
  // Tickets up to `done_` are known to be done; `marks_` holds the events of those after it.
  Ticket done_ = 0;
  std::deque<CUevent> marks_;
  std::vector<CUevent> spare_events_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<CopyQueue>> NewCudaQueue(CudaContext& context,
                                                        CudaCastKernel& kernel,
                                                        uint64_t max_pitch) {
  auto queue = std::make_unique<CudaQueue>(context, kernel, max_pitch);
  WL_RETURN_IF_ERROR(queue->Open());
  return queue;
}

}  // namespace weightlift
