#include "loader/device/cuda_region.h"

#include <fcntl.h>

#include <vector>

#include "absl/algorithm/container.h"
#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "base/units.h"
#include "loader/device/buffers.h"

namespace weightlift {
namespace {

using Handle = CUmemGenericAllocationHandle;

constexpr CUmemAllocationHandleType kHandleType = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

// Moves the end of each buffer up to a multiple of `granularity`, and drops those left empty.
// Rounding each size instead would waste up to a granule a buffer, not one in all.
std::vector<uint64_t> FitToGranularity(std::span<const uint64_t> buffer_bytes,
                                       uint64_t granularity) {
  std::vector<uint64_t> sizes;
  uint64_t wanted = 0;
  uint64_t covered = 0;
  for (const uint64_t bytes : buffer_bytes) {
    wanted += bytes;
    if (wanted <= covered) continue;
    sizes.push_back(RoundUp(wanted, granularity) - covered);
    covered += sizes.back();
  }
  return sizes;
}

absl::StatusOr<uint64_t> Granularity(const CudaDriver& driver,
                                     const CUmemAllocationProp& properties) {
  size_t granularity = 0;
  WL_RETURN_IF_ERROR(WL_CUDA(driver, cuMemGetAllocationGranularity, &granularity, &properties,
                             CU_MEM_ALLOC_GRANULARITY_MINIMUM));
  return granularity;
}

absl::StatusOr<bool> Supports(const CudaDriver& driver, CUdevice device,
                              CUdevice_attribute feature) {
  int supported = 0;
  WL_RETURN_IF_ERROR(WL_CUDA(driver, cuDeviceGetAttribute, &supported, feature, device));
  return supported != 0;
}

// A Region of GPU memory: CUDA virtual-memory allocations, mapped into one address reservation.
class CudaRegion final : public Region {
 public:
  explicit CudaRegion(CudaContext& context) : context_(context) {}
  CudaRegion(const CudaRegion&) = delete;
  CudaRegion& operator=(const CudaRegion&) = delete;

  ~CudaRegion() override {
    if (address_ == 0) return;
    context_.CleanUp([&](const CudaDriver& driver) {
      // The program's own kernels may still be using it, and unmapping need not wait for them.
      const CUresult waited = in_program_ ? driver.cuCtxSynchronize() : CUDA_SUCCESS;
      absl::Status status = driver.Check(waited, "cuCtxSynchronize");
      if (waited == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED ||
          waited == CUDA_ERROR_STREAM_CAPTURE_INVALIDATED) {
        return Annotate(status, absl::StrCat("keeping ", FormatBytes(bytes_),
                                             " that were freed while a CUDA graph was captured"));
      }
      for (const Buffer& buffer : buffers_) {
        if (buffer.mapped_at != 0) {
          status.Update(WL_CUDA(driver, cuMemUnmap, buffer.mapped_at, buffer.bytes));
        }
        status.Update(WL_CUDA(driver, cuMemRelease, buffer.handle));
      }
      status.Update(WL_CUDA(driver, cuMemAddressFree, address_, bytes_));
      return status;
    });
  }

  Address address() const override { return address_; }

  absl::StatusOr<std::vector<SharedBuffer>> Export(Access /*access*/) override {
    if (!shareable_) return NotShareable();
    std::vector<SharedBuffer> shared;
    WL_RETURN_IF_ERROR(context_.Run([&](const CudaDriver& driver) {
      for (const Buffer& buffer : buffers_) {
        int fd = -1;
        WL_RETURN_IF_ERROR(
            WL_CUDA(driver, cuMemExportToShareableHandle, &fd, buffer.handle, kHandleType, 0));
        shared.push_back({.fd = Descriptor(fd), .bytes = buffer.bytes});
        fcntl(fd, F_SETFD, FD_CLOEXEC);
      }
      return absl::OkStatus();
    }));
    return shared;
  }

  // After an error in any of these three, the destructor frees as much as was taken.
  absl::Status Create(const CudaDriver& driver, std::span<const uint64_t> buffer_bytes,
                      Sharing sharing, Fallbacks& fallbacks) {
    shareable_ = sharing == Sharing::kShareable;
    in_program_ = !shareable_;
    if (shareable_) WL_RETURN_IF_ERROR(CheckCanShare(driver));
    CUmemAllocationProp properties = Properties(sharing);
    // Unlike cuMemAlloc's, this memory can be registered with a network card only if it says so.
    WL_ASSIGN_OR_RETURN(properties.allocFlags.gpuDirectRDMACapable,
                        Supports(driver, context_.device(),
                                 CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED));
    WL_ASSIGN_OR_RETURN(const uint64_t granularity, Granularity(driver, properties));
    const std::vector<uint64_t> sizes = FitToGranularity(buffer_bytes, granularity);
    if (!absl::c_equal(sizes, buffer_bytes)) {
      fallbacks.Add(absl::StrCat("planned buffer sizes refused (the GPU allocates in units of ",
                                 FormatBytes(granularity), "); rounding them up"));
    }
    return Map(driver, sizes, granularity, Access::kWrite, [&](Handle& handle, uint64_t bytes) {
      return WL_CUDA(driver, cuMemCreate, &handle, bytes, &properties, 0);
    });
  }

  absl::Status CreateScratch(const CudaDriver& driver, uint64_t bytes) {
    // Scratch is not in the plan, so rounding it up is no fallback to report.
    Fallbacks unreported;
    absl::Status status = Create(driver, {&bytes, 1}, Sharing::kPrivate, unreported);
    in_program_ = false;
    return status;
  }

  absl::Status Import(const CudaDriver& driver, std::span<const uint64_t> buffer_bytes,
                      Access access, NextDescriptor next) {
    WL_RETURN_IF_ERROR(CheckCanShare(driver));
    WL_ASSIGN_OR_RETURN(const uint64_t granularity,
                        Granularity(driver, Properties(Sharing::kShareable)));
    const auto import = [&](Handle& handle, uint64_t /*bytes*/) -> absl::Status {
      WL_ASSIGN_OR_RETURN(const Descriptor fd, next());
      // The descriptor goes in place of the pointer, and stays ours to close.
      void* value = reinterpret_cast<void*>(static_cast<intptr_t>(fd.get()));
      return WL_CUDA(driver, cuMemImportFromShareableHandle, &handle, value, kHandleType);
    };
    WL_RETURN_IF_ERROR(Map(driver, buffer_bytes, granularity, access, import));
    in_program_ = true;
    return absl::OkStatus();
  }

  // Enabling peer access, as torch does before a kernel of one GPU touches another's tensor, opens
  // only the memory of cuMemAlloc. Without this, that kernel would be a fault that ends the
  // context. A refusal is only noted, since few programs do that.
  absl::Status OpenTo(std::span<const CUdevice> peers, Access access, Fallbacks& fallbacks) {
    if (peers.empty()) return absl::OkStatus();
    return context_.Run([&](const CudaDriver& driver) {
      if (SetAccess(driver, peers, access).ok()) return absl::OkStatus();
      for (const CUdevice peer : peers) {
        const absl::Status status = SetAccess(driver, {&peer, 1}, access);
        if (IsStickyCudaError(status)) return status;
        if (status.ok()) continue;
        fallbacks.Add(absl::StrCat("peer access refused (", status.message(), "); kernels of cuda:",
                                   peer, " cannot use the weights on cuda:", context_.device()));
      }
      return absl::OkStatus();
    });
  }

 private:
  struct Buffer {
    Handle handle = 0;
    uint64_t bytes = 0;
    CUdeviceptr mapped_at = 0;
  };

  CUmemLocation Location() const {
    return {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = context_.device()};
  }

  CUmemAllocationProp Properties(Sharing sharing) const {
    return {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
            .requestedHandleTypes =
                sharing == Sharing::kShareable ? kHandleType : CU_MEM_HANDLE_TYPE_NONE,
            .location = Location()};
  }

  absl::Status CheckCanShare(const CudaDriver& driver) const {
    WL_ASSIGN_OR_RETURN(const bool supported,
                        Supports(driver, context_.device(),
                                 CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED));
    if (supported) return absl::OkStatus();
    return absl::FailedPreconditionError("this GPU cannot share memory through file descriptors");
  }

  absl::Status Map(const CudaDriver& driver, std::span<const uint64_t> sizes, uint64_t granularity,
                   Access access, absl::FunctionRef<absl::Status(Handle&, uint64_t)> obtain) {
    bytes_ = absl::c_accumulate(sizes, uint64_t{0});
    CUdeviceptr next = 0;
    WL_RETURN_IF_ERROR(WL_CUDA(driver, cuMemAddressReserve, &next, bytes_, granularity, 0, 0));
    address_ = next;
    for (const uint64_t bytes : sizes) {
      Handle handle = 0;
      WL_RETURN_IF_ERROR(obtain(handle, bytes));
      buffers_.push_back({.handle = handle, .bytes = bytes});
      WL_RETURN_IF_ERROR(WL_CUDA(driver, cuMemMap, next, bytes, 0, handle, 0));
      buffers_.back().mapped_at = next;
      next += bytes;
    }
    const CUdevice own = context_.device();
    return SetAccess(driver, {&own, 1}, access);
  }

  absl::Status SetAccess(const CudaDriver& driver, std::span<const CUdevice> devices,
                         Access access) const {
    std::vector<CUmemAccessDesc> descriptions;
    for (const CUdevice device : devices) {
      descriptions.push_back({.location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device},
                              .flags = access == Access::kWrite ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE
                                                                : CU_MEM_ACCESS_FLAGS_PROT_READ});
    }
    return WL_CUDA(driver, cuMemSetAccess, address_, bytes_, descriptions.data(),
                   descriptions.size());
  }

  CudaContext& context_;
  bool shareable_ = false;
  // Whether the program that this library runs in may launch kernels on the region.
  bool in_program_ = false;
  CUdeviceptr address_ = 0;
  uint64_t bytes_ = 0;
  std::vector<Buffer> buffers_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Region>> NewCudaRegion(CudaContext& context,
                                                      std::span<const CUdevice> peers,
                                                      std::span<const uint64_t> buffer_bytes,
                                                      Sharing sharing, Fallbacks& fallbacks) {
  auto region = std::make_unique<CudaRegion>(context);
  WL_RETURN_IF_ERROR(context.Run([&](const CudaDriver& driver) {
    return Annotate(region->Create(driver, buffer_bytes, sharing, fallbacks),
                    "allocating " + FormatBytes(absl::c_accumulate(buffer_bytes, uint64_t{0})));
  }));
  // Shareable memory is computed with only where it is imported.
  if (sharing == Sharing::kPrivate) {
    WL_RETURN_IF_ERROR(region->OpenTo(peers, Access::kWrite, fallbacks));
  }
  return region;
}

absl::StatusOr<std::unique_ptr<Region>> NewCudaScratch(CudaContext& context, uint64_t bytes) {
  auto region = std::make_unique<CudaRegion>(context);
  WL_RETURN_IF_ERROR(context.Run([&](const CudaDriver& driver) {
    return Annotate(region->CreateScratch(driver, bytes),
                    absl::StrCat("allocating ", FormatBytes(bytes), " of scratch memory"));
  }));
  return region;
}

absl::StatusOr<std::unique_ptr<Region>> ImportCudaRegion(CudaContext& context,
                                                         std::span<const CUdevice> peers,
                                                         std::span<const uint64_t> buffer_bytes,
                                                         Access access, NextDescriptor next) {
  auto region = std::make_unique<CudaRegion>(context);
  WL_RETURN_IF_ERROR(context.Run([&](const CudaDriver& driver) {
    return region->Import(driver, buffer_bytes, access, next);
  }));
  Fallbacks refusals;
  WL_RETURN_IF_ERROR(region->OpenTo(peers, access, refusals));
  for (const std::string& note : refusals.notes()) LOG(WARNING) << note;
  return region;
}

}  // namespace weightlift
