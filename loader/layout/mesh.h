#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

namespace weightlift {

// One axis of a device mesh.
struct MeshAxis {
  uint32_t size = 1;
  // The distance between the global devices of neighbours along the axis.
  uint32_t stride = 1;

  uint32_t CoordinateOf(uint32_t device) const { return device / stride % size; }
  bool operator==(const MeshAxis&) const = default;
};

// A device mesh: named axes, which a job's global devices fill in row-major order.
class Mesh {
 public:
  // Reads "dp=2,tp=4". INVALID_ARGUMENT unless the sizes multiply to `devices`.
  static absl::StatusOr<Mesh> Parse(std::string_view text, uint32_t devices);

  static Mesh OneAxis(std::string name, uint32_t devices);

  std::optional<MeshAxis> Find(std::string_view name) const;

  // As Parse reads it.
  std::string ToString() const;

 private:
  std::vector<std::pair<std::string, uint32_t>> axes_;
};

}  // namespace weightlift
