#include "loader/device/cuda_region.h"

#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "loader/base/status.h"
#include "loader/base/text.h"
#include "loader/base/units.h"

namespace weightlift {
namespace {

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

class CudaRegion final : public Region {
 public:
  explicit CudaRegion(CudaContext& context) : context_(context) {}
  CudaRegion(const CudaRegion&) = delete;
  CudaRegion& operator=(const CudaRegion&) = delete;

  ~CudaRegion() override {
    if (address_ == 0) return;
    context_.CleanUp([&](const CudaDriver& driver) {
      absl::Status status;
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

  // After an error, the destructor frees as much as was taken.
  absl::Status Build(const CudaDriver& driver, std::span<const uint64_t> buffer_bytes,
                     Fallbacks& fallbacks) {
    const CUmemLocation location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = context_.device()};
    const CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                            .location = location};
    size_t granularity = 0;
    WL_RETURN_IF_ERROR(WL_CUDA(driver, cuMemGetAllocationGranularity, &granularity, &properties,
                               CU_MEM_ALLOC_GRANULARITY_MINIMUM));
    const std::vector<uint64_t> sizes = FitToGranularity(buffer_bytes, granularity);
    if (!absl::c_equal(sizes, buffer_bytes)) {
      fallbacks.Add(absl::StrCat("planned buffer sizes refused (the GPU allocates in units of ",
                                 FormatBytes(granularity), "); rounding them up"));
    }

    bytes_ = absl::c_accumulate(sizes, uint64_t{0});
    CUdeviceptr next = 0;
    WL_RETURN_IF_ERROR(WL_CUDA(driver, cuMemAddressReserve, &next, bytes_, granularity, 0, 0));
    address_ = next;
    for (const uint64_t bytes : sizes) {
      CUmemGenericAllocationHandle handle = 0;
      WL_RETURN_IF_ERROR(WL_CUDA(driver, cuMemCreate, &handle, bytes, &properties, 0));
      buffers_.push_back({.handle = handle, .bytes = bytes});
      WL_RETURN_IF_ERROR(WL_CUDA(driver, cuMemMap, next, bytes, 0, handle, 0));
      buffers_.back().mapped_at = next;
      next += bytes;
    }
    const CUmemAccessDesc access = {.location = location,
                                    .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    return WL_CUDA(driver, cuMemSetAccess, address_, bytes_, &access, 1);
  }

 private:
  struct Buffer {
    CUmemGenericAllocationHandle handle = 0;
    uint64_t bytes = 0;
    CUdeviceptr mapped_at = 0;
  };

  CudaContext& context_;
  CUdeviceptr address_ = 0;
  uint64_t bytes_ = 0;
  std::vector<Buffer> buffers_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Region>> NewCudaRegion(CudaContext& context,
                                                      std::span<const uint64_t> buffer_bytes,
                                                      Fallbacks& fallbacks) {
  auto region = std::make_unique<CudaRegion>(context);
  WL_RETURN_IF_ERROR(context.Run([&](const CudaDriver& driver) {
    return Annotate(region->Build(driver, buffer_bytes, fallbacks),
                    "allocating " + FormatBytes(absl::c_accumulate(buffer_bytes, uint64_t{0})));
  }));
  return region;
}

}  // namespace weightlift
