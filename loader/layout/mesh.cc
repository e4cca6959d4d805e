#include "loader/layout/mesh.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"

namespace weightlift {

absl::StatusOr<Mesh> Mesh::Parse(std::string_view text, uint32_t devices) {
  const auto refuse = [&](const auto&... why) {
    return absl::InvalidArgumentError(absl::StrCat("the mesh ", Quote(text), " ", why...));
  };
  Mesh mesh;
  uint64_t product = 1;
  for (const std::string_view axis : absl::StrSplit(text, ',')) {
    const std::pair<std::string_view, std::string_view> sides =
        absl::StrSplit(axis, absl::MaxSplits('=', 1));
    const std::string_view name = absl::StripAsciiWhitespace(sides.first);
    uint32_t size = 0;
    if (name.empty() || !absl::SimpleAtoi(sides.second, &size) || size == 0) {
      return refuse("is not a list of axes with positive sizes, such as dp=2,tp=4");
    }
    if (mesh.Find(name).has_value()) return refuse("names the axis ", Quote(name), " twice");
    product *= size;
    mesh.axes_.emplace_back(name, size);
    WL_RETURN_IF_ERROR(CheckLimit("the mesh", product, kMaxDevices, "devices"));
    WL_RETURN_IF_ERROR(CheckLimit("the mesh", mesh.axes_.size(), kMaxAxes, "axes"));
  }
  if (product != devices) {
    return refuse("has ", Count(product, "device"), ", but the job has ", devices,
                  "; change --mesh, --devices or the number of hosts");
  }
  return mesh;
}

Mesh Mesh::OneAxis(std::string name, uint32_t devices) {
  Mesh mesh;
  mesh.axes_.emplace_back(std::move(name), devices);
  return mesh;
}

std::optional<MeshAxis> Mesh::Find(std::string_view name) const {
  uint32_t stride = 1;
  for (const auto& [axis, size] : std::views::reverse(axes_)) {
    if (axis == name) return MeshAxis{.size = size, .stride = stride};
    stride *= size;
  }
  return std::nullopt;
}

std::string Mesh::ToString() const { return absl::StrJoin(axes_, ",", absl::PairFormatter("=")); }

}  // namespace weightlift
