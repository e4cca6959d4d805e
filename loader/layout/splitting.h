// From a rule's splits to a cut.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/layout/join.h"
#include "loader/layout/mesh.h"
#include "loader/layout/shard_spec.h"
#include "weightlift/v1/layout.pb.h"

namespace weightlift {

// Tensors that one rule takes, with the same types and shape.
struct TensorKind {
  const v1::Rule* rule = nullptr;
  // Of the result.
  DType dtype = DType::kU8;
  Dims shape;
  Seams seams;
  // Begins a message about one of them.
  std::string context;
};

// A cut for each kind, on all devices. Where the size of an axis is to blame for a refusal, it
// lists those that would suit all kinds.
absl::StatusOr<std::vector<ShardSpec>> SplitKinds(const std::vector<TensorKind>& kinds,
                                                  const Mesh& mesh);

}  // namespace weightlift
