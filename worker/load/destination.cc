#include "worker/load/destination.h"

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

absl::StatusOr<Weights> Destination::Open(const Request& request) {
  return Weights::Allocate(request.plan, request.devices, request.sharing, request.fallbacks,
                           request.progress, request.stop, Weights::Pages::kByBlock);
}

absl::StatusOr<Weights> CallerViews::Open(const Request& request) {
  const HostPlan& host = request.plan;
  const Sharding& sharding = host.plan().sharding();
  Placement placement(request.devices.size(), sharding.targets.size());
  for (uint32_t target = 0; target < sharding.targets.size(); ++target) {
    const ShardSpec& spec = host.plan().ShardSpecOf(target);
    for (uint32_t device = 0; device < request.devices.size(); ++device) {
      const auto given = addresses_.find({sharding.targets[target].tensor, device});
      for (const Fill& fill : spec.ShardOn(host.first_device() + device).fills) {
        const uint32_t view = fill.view_index();
        if (given == addresses_.end() || view >= given->second.size() || given->second[view] == 0) {
          return absl::InvalidArgumentError(
              absl::StrCat("there is no memory for ", Quote(host.plan().TensorOf(target).name)));
        }
        placement.Set(target, device, view, given->second[view]);
        // A view spans at least its own bytes, whatever its strides.
        const DType dtype = fill.view == nullptr ? spec.dtype : fill.view->dtype;
        if (host.kind() != DeviceKind::kCpu) continue;
        AskForHugePages(given->second[view], ElementCount(fill.extent) * DTypeBits(dtype) / 8);
      }
    }
  }
  return Weights::Borrow(host, request.devices, std::move(placement));
}

}  // namespace weightlift
