// From a rule's splits to a shard spec.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/layout/join.h"
#include "loader/layout/mesh.h"
#include "loader/layout/shard_spec.h"
#include "weightlift/v1/layout.pb.h"

namespace weightlift {

// A class of tensors that match the same rule and have the same types and shape.
struct TensorKind {
  const v1::Rule* rule = nullptr;
  // The type and shape after any cast or join.
  DType dtype = DType::kU8;
  Dims shape;
  Seams seams;
  // The start of an error message about one of these tensors.
  std::string context;
};

// A shard spec for each kind, with no `sites` yet. Where the size of an axis is to blame for a
// refusal, it lists those that would suit all kinds.
absl::StatusOr<std::vector<ShardSpec>> SplitKinds(const std::vector<TensorKind>& kinds,
                                                  const Mesh& mesh);

}  // namespace weightlift
