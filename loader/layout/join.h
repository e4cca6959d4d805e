// Renames, concatenates and stacks stored tensors. Only their metadata changes: no bytes move.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/checkpoint/manifest.h"
#include "weightlift/v1/layout.pb.h"

namespace weightlift {

// A stored tensor that goes into a concatenation or a stack.
struct JoinPart {
  const StoredTensor* tensor = nullptr;
  // Its position in the stack, and in the rule's `order`.
  uint64_t index = 0;
  uint32_t part = 0;
};

// The sizes of the parts of the dimension that is concatenated. Empty if none is.
struct Seams {
  uint32_t dim = 0;
  std::vector<uint64_t> sizes;
};

// The result of a join, as if it had been stored so, and where its parts meet.
struct Joined {
  StoredTensor tensor;
  Seams seams;
};

// The tensor that `rule` makes of `parts`, of which there is at least one. INVALID_ARGUMENT, with
// only the cause, if any is missing, is there twice or does not fit.
absl::StatusOr<Joined> JoinTensors(const v1::Rule& rule, std::string name,
                                   std::vector<JoinPart> parts);

// A dimension as rules give it, where negative counts from the last.
absl::StatusOr<uint32_t> ResolveDim(int64_t dim, size_t rank);

}  // namespace weightlift
