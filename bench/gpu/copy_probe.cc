// The most that any loader could move: large copies from pinned memory to all the given GPUs at
// once, with no storage involved. Prints JSON.
#include <chrono>
#include <cstring>
#include <iostream>
#include <memory>
#include <vector>

#include "base/status.h"
#include "base/text.h"
#include "base/units.h"
#include "loader/device/device_spec.h"
#include "loader/device/host_memory.h"

namespace weightlift {
namespace {

constexpr uint64_t kCopyBytes = 64 * kMiB;

struct Target {
  std::unique_ptr<Region> region;
  std::unique_ptr<CopyQueue> queue;
};

absl::Status CopyToAll(const std::byte* source, std::vector<Target>& targets, uint64_t copies) {
  for (uint64_t i = 0; i < copies; ++i) {
    for (Target& target : targets) {
      WL_RETURN_IF_ERROR(target.queue->Put(
          {.from = source, .to = target.region->address(), .row_bytes = kCopyBytes}));
    }
  }
  for (Target& target : targets) {
    WL_ASSIGN_OR_RETURN(const CopyQueue::Ticket ticket, target.queue->Mark());
    WL_RETURN_IF_ERROR(target.queue->Wait(ticket));
  }
  return absl::OkStatus();
}

absl::Status Probe(std::string_view devices_text, std::string_view bytes_text) {
  WL_ASSIGN_OR_RETURN(const DeviceSpec spec, ParseDeviceSpec(devices_text));
  WL_ASSIGN_OR_RETURN(const uint64_t bytes_each, ParseBytes(bytes_text));
  WL_ASSIGN_OR_RETURN(const std::vector<DeviceInfo> infos, ListDevices(spec));
  std::vector<std::unique_ptr<Device>> devices;
  for (const DeviceInfo& info : infos) {
    WL_ASSIGN_OR_RETURN(devices.emplace_back(), OpenDevice(info));
  }

  Fallbacks fallbacks;
  WL_ASSIGN_OR_RETURN(const HostMemory memory, HostMemory::Allocate(kCopyBytes, fallbacks));
  std::memset(memory.span().data(), 1, kCopyBytes);
  const std::unique_ptr<Pin> pin = devices.front()->PinSource(memory.span(), fallbacks);
  for (const std::string& note : fallbacks.notes()) std::cerr << note << '\n';
  if (pin == nullptr) return absl::FailedPreconditionError("the source is not pinned");

  std::vector<Target> targets;
  for (const auto& device : devices) {
    Target& target = targets.emplace_back();
    WL_ASSIGN_OR_RETURN(target.region,
                        device->Allocate({&kCopyBytes, 1}, Sharing::kPrivate, fallbacks));
    WL_ASSIGN_OR_RETURN(target.queue, device->NewQueue());
  }

  // An idle GPU lowers its link's speed, and the first copy pays for raising it.
  WL_RETURN_IF_ERROR(CopyToAll(memory.span().data(), targets, 1));
  const uint64_t copies = CeilDiv(bytes_each, kCopyBytes);
  const auto start = std::chrono::steady_clock::now();
  WL_RETURN_IF_ERROR(CopyToAll(memory.span().data(), targets, copies));
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  std::cout << R"({"seconds": )" << elapsed.count() << R"(, "bytes": )"
            << copies * kCopyBytes * targets.size() << "}\n";
  return absl::OkStatus();
}

}  // namespace
}  // namespace weightlift

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "Usage: copy_probe DEVICES BYTES_A_DEVICE\n";
    return 2;
  }
  const absl::Status status = weightlift::Probe(argv[1], argv[2]);
  if (!status.ok()) std::cerr << "copy_probe: " << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
