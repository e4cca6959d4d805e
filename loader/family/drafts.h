// Every rule that a family and a weight format could need. A rule's sizes are only worked out once
// it is known to apply, so a config need not describe modules that its model lacks.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/json_tree.h"
#include "loader/family/config_reader.h"
#include "loader/family/layer_kinds.h"
#include "weightlift/v1/layout.pb.h"

namespace weightlift {

// A candidate rule: its pattern and what it is for, with no sizes yet.
struct RuleDraft {
  enum class Kind : uint8_t {
    kWhole,    // A module that tp replicates.
    kPart,     // A known tensor of a split module.
    kStray,    // Any other tensor of a split module.
    kUnknown,  // What the family does not name.
  };
  // Which pipeline-parallel stages get the tensors.
  enum class Stage : uint8_t { kAll, kFirst, kLast, kLayer, kExtraLayer };

  Kind kind = Kind::kUnknown;
  Stage stage = Stage::kAll;
  std::string match;
  // The draft's entries in the data files. Null where there is none.
  const JsonTree* group = nullptr;
  const JsonTree* module = nullptr;
  const JsonTree* part = nullptr;
  // Null unless the draft is for just the layers of one kind.
  const LayerKind* layers = nullptr;

  bool in_layer() const { return stage == Stage::kLayer || stage == Stage::kExtraLayer; }
};

// Whether it is for the weights themselves of a split module.
inline bool IsWeights(const RuleDraft& draft) {
  return draft.kind == RuleDraft::Kind::kPart && (*draft.part)["weights"].is_true();
}

// Whether the settings of a format call for `part`, one of its tensors.
bool HasPart(const JsonTree& part, const ConfigReader& quantization);

// What a draft's rule depends on in the checkpoint.
struct DraftFacts {
  bool quantised = false;  // Its module is quantised.
  bool both_ends = false;  // Its tensors serve the first and the last stage.
  bool scalars = false;    // Each of its tensors is a single element.
};

// A builder of the drafts, and then the rules, for one family and weight format. Errors are those
// of ConfigReader.
class RuleDrafter {
 public:
  // The arguments outlive this and its drafts.
  RuleDrafter(const JsonTree& family, const JsonTree& format, const ConfigReader& model,
              const ConfigReader& quantization)
      : family_(family), format_(format), model_(model), quantization_(quantization) {}

  // In order of priority: a tensor takes the first draft that matches its name. `kinds` outlive
  // the drafts.
  absl::StatusOr<std::vector<RuleDraft>> Drafts(const std::vector<LayerKind>& kinds) const;

  // Turns a draft into a rule.
  absl::StatusOr<v1::Rule> Finish(const RuleDraft& draft, DraftFacts facts) const;

 private:
  void AddGroup(const JsonTree& group, RuleDraft::Stage stage, const std::string& start,
                std::vector<RuleDraft>& drafts) const;
  void AddLayers(RuleDraft::Stage stage, const std::string& before, const std::string& numbers,
                 std::vector<RuleDraft>& drafts) const;
  absl::Status AddSplit(const RuleDraft& draft, bool quantised, v1::Rule& rule) const;

  const JsonTree& family_;
  const JsonTree& format_;
  const ConfigReader& model_;
  const ConfigReader& quantization_;
};

}  // namespace weightlift
