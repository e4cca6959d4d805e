#include "worker/load/destinations.h"

#include <sys/mman.h>

#include <bit>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/text.h"

namespace weightlift {
namespace {

// Frameworks allocate in small pages, whose faults would cost several times the copy. Pages that
// have been touched stay as they are.
void AskForHugePages(Address address, uint64_t bytes) {
  const Range inner{RoundUp(address, kHugePageBytes), RoundDown(address + bytes, kHugePageBytes)};
  if (!inner.empty()) madvise(std::bit_cast<void*>(inner.begin), inner.size(), MADV_HUGEPAGE);
}

}  // namespace

absl::StatusOr<Weights> BorrowDestinations(const HostPlan& plan, std::span<Device* const> devices,
                                           const Destinations& destinations) {
  const size_t targets = plan.plan().sharding().targets.size();
  std::vector addresses(devices.size(), std::vector<Address>(targets));
  for (uint32_t target = 0; target < targets; ++target) {
    const std::string& name = plan.plan().TensorOf(target).name;
    const auto given = destinations.find(name);
    for (uint32_t device = 0; device < devices.size(); ++device) {
      const uint64_t bytes = plan.ShardBytes(target, device);
      if (bytes == 0) continue;
      if (given == destinations.end() || device >= given->second.size() ||
          given->second[device] == 0) {
        return absl::InvalidArgumentError(absl::StrCat("there is no memory for ", Quote(name)));
      }
      addresses[device][target] = given->second[device];
      if (plan.kind() == DeviceKind::kCpu) AskForHugePages(given->second[device], bytes);
    }
  }
  return Weights::Borrow(plan, devices, Placement(std::move(addresses)));
}

}  // namespace weightlift
