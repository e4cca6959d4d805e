#include "loader/device/cuda_device.h"

#include <sys/mman.h>

#include <array>
#include <string>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "loader/device/buffers.h"
#include "loader/device/cuda_cast.h"
#include "loader/device/cuda_context.h"
#include "loader/device/cuda_driver.h"
#include "loader/device/cuda_queue.h"
#include "loader/device/cuda_region.h"

namespace weightlift {
namespace {

// A range of host memory that is page-locked with cuMemHostRegister.
class CudaPin final : public Pin {
 public:
  explicit CudaPin(std::shared_ptr<CudaContext> context) : context_(std::move(context)) {}
  CudaPin(const CudaPin&) = delete;
  CudaPin& operator=(const CudaPin&) = delete;

  ~CudaPin() override {
    if (memory_.empty()) return;
    context_->CleanUp([&](const CudaDriver& driver) {
      return WL_CUDA(driver, cuMemHostUnregister, memory_.data());
    });
    madvise(memory_.data(), memory_.size(), MADV_DOFORK);
  }

  absl::Status Register(std::span<std::byte> memory) {
    return context_->Run([&](const CudaDriver& driver) {
      WL_RETURN_IF_ERROR(WL_CUDA(driver, cuMemHostRegister, memory.data(), memory.size(),
                                 CU_MEMHOSTREGISTER_PORTABLE));
      memory_ = memory;
      // The GPU reads the pages that were pinned. After a fork, an older kernel would move our next
      // write to a copy of them.
      madvise(memory_.data(), memory_.size(), MADV_DONTFORK);
      return absl::OkStatus();
    });
  }

 private:
  std::shared_ptr<CudaContext> context_;
  std::span<std::byte> memory_;
};

// The Device of one GPU, in its primary context.
class CudaDevice final : public Device {
 public:
  CudaDevice(DeviceInfo info, std::unique_ptr<CudaContext> context, uint64_t max_pitch,
             std::vector<CUdevice> peers)
      : info_(std::move(info)),
        context_(std::move(context)),
        cast_kernel_(*context_),
        max_pitch_(max_pitch),
        peers_(std::move(peers)) {}

  const DeviceInfo& info() const override { return info_; }

  absl::StatusOr<std::vector<MemoryPool>> Pools() override {
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    WL_RETURN_IF_ERROR(context_->Run([&](const CudaDriver& driver) {
      return WL_CUDA(driver, cuMemGetInfo, &free_bytes, &total_bytes);
    }));
    return std::vector<MemoryPool>{
        {.key = info_.uuid,
         .description = absl::StrCat("memory of ", info_.name, " (", info_.model, ")"),
         .free_bytes = free_bytes}};
  }

  absl::StatusOr<std::unique_ptr<Region>> Allocate(std::span<const uint64_t> buffer_bytes,
                                                   Sharing sharing, Fallbacks& fallbacks) override {
    WL_RETURN_IF_ERROR(RegionBytes(info_, buffer_bytes).status());
    return NewCudaRegion(*context_, peers_, buffer_bytes, sharing, fallbacks);
  }

  absl::StatusOr<std::unique_ptr<Region>> Import(std::span<const uint64_t> buffer_bytes,
                                                 Access access, NextDescriptor next) override {
    WL_RETURN_IF_ERROR(RegionBytes(info_, buffer_bytes).status());
    return ImportCudaRegion(*context_, peers_, buffer_bytes, access, next);
  }

  std::unique_ptr<Pin> PinSource(std::span<std::byte> memory, Fallbacks& fallbacks) override {
    if (memory.empty()) return nullptr;
    auto pin = std::make_unique<CudaPin>(context_);
    const absl::Status status = pin->Register(memory);
    if (status.ok()) return pin;
    fallbacks.Add(
        absl::StrCat("pinning refused (", status.message(), "); copying from pageable memory"));
    return nullptr;
  }

  absl::StatusOr<std::unique_ptr<CopyQueue>> NewQueue() override {
    return NewCudaQueue(*context_, cast_kernel_, max_pitch_);
  }

  absl::Status Read(Address from, std::span<std::byte> into) override {
    if (into.empty()) return absl::OkStatus();
    return context_->Run([&](const CudaDriver& driver) {
      return WL_CUDA(driver, cuMemcpyDtoH, into.data(), from, into.size());
    });
  }

 private:
  DeviceInfo info_;
  std::shared_ptr<CudaContext> context_;
  CudaCastKernel cast_kernel_;
  uint64_t max_pitch_;
  std::vector<CUdevice> peers_;
};

// A visible GPU: the driver's handle and its description.
struct Gpu {
  CUdevice device = 0;
  DeviceInfo info;
};

std::string UuidText(const CUuuid& uuid) {
  const std::string hex = absl::BytesToHexString({uuid.bytes, sizeof(uuid.bytes)});
  return absl::StrCat("GPU-", hex.substr(0, 8), "-", hex.substr(8, 4), "-", hex.substr(12, 4), "-",
                      hex.substr(16, 4), "-", hex.substr(20));
}

absl::Status Identify(const CudaDriver& driver, int ordinal, Gpu& gpu) {
  WL_RETURN_IF_ERROR(WL_CUDA(driver, cuDeviceGet, &gpu.device, ordinal));
  CUuuid uuid{};
  WL_RETURN_IF_ERROR(WL_CUDA(driver, cuDeviceGetUuid, &uuid, gpu.device));
  std::array<char, 256> model{};
  WL_RETURN_IF_ERROR(WL_CUDA(driver, cuDeviceGetName, model.data(), model.size() - 1, gpu.device));
  gpu.info.uuid = UuidText(uuid);
  gpu.info.model = model.data();
  // A driver from before CUDA 12.2 does not know the attribute.
  int node = -1;
  const CUresult asked =
      driver.cuDeviceGetAttribute(&node, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, gpu.device);
  if (asked == CUDA_ERROR_INVALID_VALUE) return absl::OkStatus();
  WL_RETURN_IF_ERROR(driver.Check(asked, "cuDeviceGetAttribute"));
  if (node >= 0) gpu.info.numa_node = node;
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Gpu>> ListGpus(const CudaDriver& driver) {
  int count = 0;
  WL_RETURN_IF_ERROR(WL_CUDA(driver, cuDeviceGetCount, &count));
  if (count == 0) return absl::NotFoundError("the NVIDIA driver sees no GPU");
  std::vector<Gpu> gpus;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    Gpu gpu = {.info = {.kind = DeviceKind::kCuda, .name = absl::StrCat("cuda:", ordinal)}};
    const absl::Status status = Identify(driver, ordinal, gpu);
    WL_RETURN_IF_ERROR(Annotate(status, gpu.info.name));
    gpus.push_back(std::move(gpu));
  }
  return gpus;
}

absl::StatusOr<int> Attribute(const CudaDriver& driver, const Gpu& gpu,
                              CUdevice_attribute attribute) {
  int value = 0;
  WL_RETURN_IF_ERROR(Annotate(WL_CUDA(driver, cuDeviceGetAttribute, &value, attribute, gpu.device),
                              gpu.info.name));
  return value;
}

// The GPUs in `all` whose kernels can reach the memory of `gpu`.
absl::StatusOr<std::vector<CUdevice>> PeersOf(const CudaDriver& driver, const Gpu& gpu,
                                              std::span<const Gpu> all) {
  std::vector<CUdevice> peers;
  for (const Gpu& other : all) {
    if (other.device == gpu.device) continue;
    int reaches = 0;
    WL_RETURN_IF_ERROR(Annotate(
        WL_CUDA(driver, cuDeviceCanAccessPeer, &reaches, other.device, gpu.device), gpu.info.name));
    if (reaches != 0) peers.push_back(other.device);
  }
  return peers;
}

absl::StatusOr<std::unique_ptr<Device>> Open(const CudaDriver& driver, const Gpu& gpu,
                                             std::span<const Gpu> all) {
  WL_ASSIGN_OR_RETURN(
      const int can_map,
      Attribute(driver, gpu, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED));
  if (can_map == 0) {
    return absl::FailedPreconditionError(
        absl::StrCat(gpu.info.name, ": ", gpu.info.model,
                     " lacks CUDA's virtual memory management, which weightlift needs"));
  }
  WL_ASSIGN_OR_RETURN(const int max_pitch, Attribute(driver, gpu, CU_DEVICE_ATTRIBUTE_MAX_PITCH));
  WL_ASSIGN_OR_RETURN(std::vector<CUdevice> peers, PeersOf(driver, gpu, all));
  WL_ASSIGN_OR_RETURN(auto context, CudaContext::Retain(driver, gpu.device, gpu.info.name));
  return std::make_unique<CudaDevice>(gpu.info, std::move(context), max_pitch, std::move(peers));
}

}  // namespace

absl::StatusOr<std::vector<DeviceInfo>> ListCudaDevices() {
  WL_ASSIGN_OR_RETURN(const CudaDriver* driver, LoadCudaDriver());
  WL_ASSIGN_OR_RETURN(const std::vector<Gpu> gpus, ListGpus(*driver));
  std::vector<DeviceInfo> devices;
  devices.reserve(gpus.size());
  for (const Gpu& gpu : gpus) devices.push_back(gpu.info);
  return devices;
}

absl::StatusOr<std::optional<DeviceInfo>> CurrentCudaDevice() {
  WL_ASSIGN_OR_RETURN(const CudaDriver* driver, LoadCudaDriver());
  CUcontext context = nullptr;
  WL_RETURN_IF_ERROR(WL_CUDA(*driver, cuCtxGetCurrent, &context));
  if (context == nullptr) return std::nullopt;
  CUdevice device = 0;
  WL_RETURN_IF_ERROR(WL_CUDA(*driver, cuCtxGetDevice, &device));
  WL_ASSIGN_OR_RETURN(const std::vector<Gpu> gpus, ListGpus(*driver));
  for (const Gpu& gpu : gpus) {
    if (gpu.device == device) return gpu.info;
  }
  return absl::InternalError("the current CUDA context is on none of the visible GPUs");
}

absl::StatusOr<std::unique_ptr<Device>> OpenCudaDevice(const DeviceInfo& info) {
  WL_ASSIGN_OR_RETURN(const CudaDriver* driver, LoadCudaDriver());
  WL_ASSIGN_OR_RETURN(const std::vector<Gpu> gpus, ListGpus(*driver));
  for (const Gpu& gpu : gpus) {
    if (gpu.info.uuid == info.uuid) return Open(*driver, gpu, gpus);
  }
  return absl::NotFoundError(absl::StrCat(info.name, ": this process does not see ", info.uuid));
}

}  // namespace weightlift
