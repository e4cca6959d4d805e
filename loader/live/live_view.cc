#include "loader/live/live_view.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "base/status.h"
#include "base/units.h"

namespace weightlift {
namespace {

constexpr uint64_t kSampledBytes = 4 * kKiB;
// A GPU's strided memory comes to the host in pieces of this size, gaps included.
constexpr uint64_t kScratchBytes = kMiB;

// One dimension of a copy, in bytes.
struct Axis {
  uint64_t count;
  uint64_t from;
  uint64_t to;
};
// Outermost first. The last is a run of bytes.
using Axes = absl::InlinedVector<Axis, 4>;

Axes AxesOf(const LiveView& view) {
  Axes axes = {{view.element_bytes, 1, 1}};
  for (size_t dim = view.shape.size(); dim-- > 0;) {
    Axis& inner = axes.front();
    const uint64_t step = view.strides[dim] * view.element_bytes;
    if (view.shape[dim] == 1 || step == inner.count * inner.from) {
      inner.count *= view.shape[dim];
    } else {
      axes.insert(axes.begin(), Axis{view.shape[dim], step, inner.count * inner.to});
    }
  }
  return axes;
}

template <size_t kBytes>
void CopyElements(const std::byte* from, const Axis& axis, std::byte* to) {
  for (uint64_t i = 0; i < axis.count; ++i)
    std::memcpy(to + i * axis.to, from + i * axis.from, kBytes);
}

void CopyOnHost(const std::byte* from, std::span<const Axis> axes, std::byte* to) {
  const Axis& outer = axes.front();
  if (axes.size() == 1) {
    std::memcpy(to, from, outer.count);
  } else if (axes.size() == 2 && axes[1].count == 2) {
    CopyElements<2>(from, outer, to);
  } else if (axes.size() == 2 && axes[1].count == 4) {
    CopyElements<4>(from, outer, to);
  } else {
    for (uint64_t i = 0; i < outer.count; ++i)
      CopyOnHost(from + i * outer.from, axes.subspan(1), to + i * outer.to);
  }
}

absl::Status CopyBox(Device* device, Address from, Axes axes, std::byte* to) {
  if (device == nullptr) {
    CopyOnHost(reinterpret_cast<const std::byte*>(from), axes,
               to);  // NOLINT(performance-no-int-to-ptr)
    return absl::OkStatus();
  }
  uint64_t extent = 1;
  for (const Axis& axis : axes) extent += (axis.count - 1) * axis.from;
  const auto outer = std::span(axes).first(axes.size() - 1);
  const auto widest = std::ranges::max_element(
      outer, {}, [](const Axis& axis) { return axis.count > 1 ? axis.from + 1 : 0; });
  if (widest == outer.end() || widest->count == 1) return device->Read(from, {to, extent});
  if (extent <= kScratchBytes) {
    std::vector<std::byte> scratch(extent);
    WL_RETURN_IF_ERROR(device->Read(from, scratch));
    CopyOnHost(scratch.data(), axes, to);
    return absl::OkStatus();
  }
  const uint64_t count = widest->count;
  const uint64_t half = widest->count = count / 2;
  WL_RETURN_IF_ERROR(CopyBox(device, from, axes, to));
  widest->count = count - half;
  return CopyBox(device, from + half * widest->from, axes, to + half * widest->to);
}

// Divides a range of the row-major bytes into whole steps of the outer axis, and parts of two.
absl::Status CopyRange(Device* device, Address from, std::span<const Axis> axes, uint64_t offset,
                       std::span<std::byte> into) {
  const Axis& outer = axes.front();
  while (!into.empty()) {
    const Address step = from + offset / outer.to * outer.from;
    const uint64_t within = offset % outer.to;
    uint64_t bytes = into.size() - into.size() % outer.to;
    if (within == 0 && bytes > 0) {
      Axes whole(axes.begin(), axes.end());
      whole.front().count = bytes / outer.to;
      WL_RETURN_IF_ERROR(CopyBox(device, step, std::move(whole), into.data()));
    } else {
      bytes = std::min<uint64_t>(into.size(), outer.to - within);
      WL_RETURN_IF_ERROR(CopyRange(device, step, axes.subspan(1), within, into.first(bytes)));
    }
    offset += bytes;
    into = into.subspan(bytes);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status LiveView::Read(uint64_t offset, std::span<std::byte> into) const {
  return CopyRange(device, address, AxesOf(*this), offset, into);
}

absl::StatusOr<uint64_t> LiveView::Sample() const {
  std::array<std::byte, kSampledBytes> part{};
  const std::span<std::byte> into = std::span(part).first(std::min(bytes(), kSampledBytes));
  const uint64_t last = bytes() - into.size();
  uint64_t hash = 0;
  for (const uint64_t offset : {uint64_t{0}, last / 2, last}) {
    WL_RETURN_IF_ERROR(Read(offset, into));
    hash = XXH3_64bits_withSeed(into.data(), into.size(), hash);
    if (last == 0) break;
  }
  return hash;
}

}  // namespace weightlift
