// Whether a checkpoint's tensors are those that its family and config lead one to expect.
#pragma once

#include <vector>

#include "absl/status/status.h"
#include "loader/checkpoint/manifest.h"
#include "loader/family/drafts.h"

namespace weightlift {

// A draft, and the tensors to which it applies: at least one.
struct DraftUse {
  const RuleDraft* draft;
  std::vector<const StoredTensor*> tensors;
};

// Refuses missing layers, experts, weights and scales. Messages follow "config.json ".
absl::Status CheckCoverage(const std::vector<DraftUse>& uses, const JsonTree& family,
                           const JsonTree& format, const ConfigReader& model,
                           const ConfigReader& quantization);

// Refuses a checkpoint without its embeddings, its final norm or a module of all its layers, or,
// unless it is tied or a base model, without its output head. `config` is the whole file. Errors
// are as above.
absl::Status CheckWholeModel(const std::vector<DraftUse>& uses, const JsonTree& family,
                             const JsonTree& config, bool tied);

}  // namespace weightlift
