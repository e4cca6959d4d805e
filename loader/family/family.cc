#include "loader/family/family.h"

#include <re2/re2.h>
#include <re2/set.h>

#include <algorithm>
#include <numeric>
#include <set>
#include <string_view>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/str_join.h"
#include "base/json_tree.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/units.h"
#include "loader/checkpoint/config.h"
#include "loader/checkpoint/messages.h"
#include "loader/family/catalogue.h"
#include "loader/family/config_reader.h"
#include "loader/family/coverage.h"
#include "loader/family/drafts.h"
#include "loader/family/layer_kinds.h"

namespace weightlift {
namespace {

using Kind = RuleDraft::Kind;

std::vector<DraftUse> MatchDrafts(const std::vector<RuleDraft>& drafts, const Manifest& manifest) {
  RE2::Options options;
  options.set_never_capture(true);
  options.set_dot_nl(true);  // As when the rules are applied.
  options.set_max_mem(32 * kMiB);
  RE2::Set patterns(options, RE2::ANCHOR_BOTH);
  std::vector<DraftUse> uses;
  for (const RuleDraft& draft : drafts) {
    CHECK_GE(patterns.Add(draft.match, nullptr), 0) << draft.match;
    uses.push_back({&draft});
  }
  CHECK(patterns.Compile());
  std::vector<int> matches;
  for (const StoredTensor& tensor : manifest.tensors()) {
    if (!patterns.Match(tensor.name, &matches)) continue;
    uses[std::ranges::min(matches)].tensors.push_back(&tensor);
  }
  std::erase_if(uses, [](const DraftUse& use) { return use.tensors.empty(); });
  return uses;
}

// Whether each tensor of a split module is one that the format knows how to split.
absl::Status CheckParts(const DraftUse& use, const JsonTree& quantization) {
  const std::string declared =
      quantization.present()
          ? absl::StrCat("has the quant_method ", quantization["quant_method"].Describe())
          : "has no quantization_config";
  const auto refuse = [&](const StoredTensor& tensor, std::string_view problem) {
    return Refusal(declared, ", which leaves open how to split ", Quote(tensor.name), ": ",
                   problem);
  };
  if (use.draft->kind == Kind::kStray) {
    return refuse(*use.tensors[0], "it is an unknown tensor in a module that is split");
  }
  if (use.draft->kind != Kind::kPart) return absl::OkStatus();
  const std::vector<JsonTree>& dtypes = (*use.draft->part)["dtypes"].items;
  const bool scalar = (*use.draft->part)["scalar"].is_true();
  const bool per_output = (*use.draft->part)["per_output"].is_true();
  for (const StoredTensor* tensor : use.tensors) {
    const std::string_view dtype = DTypeName(tensor->dtype);
    if (!dtypes.empty() && std::ranges::find(dtypes, dtype, &JsonTree::text) == dtypes.end()) {
      return refuse(*tensor, absl::StrCat("it is quantised to ", dtype));
    }
    if (scalar && ElementCount(tensor->shape) != 1) {
      return refuse(*tensor, absl::StrCat("it is ", FormatDims(tensor->shape),
                                          ", not one scale for the whole weight"));
    }
    if (per_output && !tensor->shape.empty() && ElementCount(tensor->shape) != tensor->shape[0]) {
      return refuse(*tensor, absl::StrCat("it is ", FormatDims(tensor->shape),
                                          ", not one scale for all outputs or one for each"));
    }
  }
  return absl::OkStatus();
}

// Whether the layers are made of the family's modules. Were one missing and an unknown matrix
// there, such as a fused form of it, that would be replicated beside its split partners.
absl::Status CheckLayers(const std::vector<DraftUse>& uses, const JsonTree& config) {
  std::set<const JsonTree*> modules;
  std::vector<const JsonTree*> groups;
  const StoredTensor* unknown = nullptr;
  for (const auto& [draft, tensors] : uses) {
    if (!draft->in_layer()) continue;
    if (draft->kind == Kind::kPart) {
      modules.insert(draft->module);
      if (!(*draft->module)["bare"].present()) groups.push_back(draft->group);
    }
    if (draft->kind != Kind::kUnknown) continue;
    for (const StoredTensor* tensor : tensors) {
      if (unknown == nullptr && tensor->shape.size() > 1) unknown = tensor;
    }
  }
  const std::string declared = absl::StrCat("has the model_type ", config["model_type"].Describe());
  if (groups.empty()) {
    return Refusal(declared, ", but no tensor is named as that family's layers are",
                   uses.empty() ? ""
                                : absl::StrCat(" (there is ", Quote(uses.back().tensors[0]->name),
                                               ", for one)"));
  }
  if (unknown == nullptr) return absl::OkStatus();
  for (const JsonTree* group : groups) {
    for (const JsonTree& module : (*group)["modules"].items) {
      if (!module["split"].present() || modules.contains(&module)) continue;
      return Refusal(declared, ", but the layers lack its ", group->key, " module ",
                     Quote(module["match"].text), " and hold the unknown ", Quote(unknown->name));
    }
  }
  return absl::OkStatus();
}

// Whether the tensors have the sizes that the config gives the module, and that `rule` splits.
absl::Status CheckShapes(const DraftUse& use, const v1::Rule& rule, bool quantised) {
  for (const v1::Split& split : rule.split()) {
    const uint64_t size = std::reduce(split.segments().begin(), split.segments().end());
    const uint64_t block = std::max<uint64_t>(split.block(), 1);
    uint64_t stored = 0;
    for (const uint64_t segment : split.segments()) stored += CeilDiv(segment, block);
    const bool of_experts = split.axes(0) == "ep";
    for (const StoredTensor* tensor : use.tensors) {
      const int64_t dims = std::ssize(tensor->shape);
      const int64_t dim = split.dim() < 0 ? dims + split.dim() : split.dim();
      const bool has_dim = dim >= 0 && dim < dims;
      if (has_dim && (tensor->shape[dim] == stored || tensor->shape[dim] == CeilDiv(size, block)))
        continue;
      std::vector<std::string_view> formulas;
      if (of_experts) formulas.push_back((*use.draft->group)["experts"].text);
      for (const JsonTree& one : (*use.draft->module)["sizes"].items) {
        if (!of_experts) formulas.push_back(one.text);
      }
      std::string_view cure = "; correct the config";
      if (quantised) cure = "; correct that or the quantization_config";
      if (dims == 1 && IsWeights(*use.draft))
        cure = ", as in a flattened FSDP save; save the full state dict";
      return Refusal("gives ", absl::StrJoin(formulas, " + "), " as ", size, ", but ",
                     Quote(tensor->name), " has the shape ", FormatDims(tensor->shape), cure);
    }
  }
  return absl::OkStatus();
}

// Error messages are worded to follow "config.json ".
absl::StatusOr<v1::Layout> LayoutFor(const JsonTree& config, const Manifest& manifest) {
  WL_ASSIGN_OR_RETURN(const JsonTree family, FindFamily(config));
  const JsonTree& section = family["section"].present() ? config[family["section"].text] : config;
  if (section.present() && section.kind != JsonTree::Kind::kObject) {
    return Refusal("gives ", section.key, " as ", section.Describe(), ", not an object");
  }
  // Settings of the whole model may be at either level.
  const auto holder = [&](std::string_view name) {
    return config[name].present() ? &config : &section;
  };
  const JsonTree& quantization = (*holder("quantization_config"))["quantization_config"];
  WL_ASSIGN_OR_RETURN(const JsonTree format, FindWeightFormat(quantization));
  WL_ASSIGN_OR_RETURN(const JsonTree weights, FindWeightSettings(quantization, format));
  WL_ASSIGN_OR_RETURN(
      const bool tied,
      ConfigReader(*holder("tie_word_embeddings"), family).Flag("tie_word_embeddings"));

  const ConfigReader model_settings(section, family);
  const ConfigReader format_settings(weights, format);
  const RuleDrafter drafter(family, format, model_settings, format_settings);
  WL_ASSIGN_OR_RETURN(const std::vector<LayerKind> kinds, FindLayerKinds(family, model_settings));
  WL_ASSIGN_OR_RETURN(const std::vector<RuleDraft> drafts, drafter.Drafts(kinds));
  const std::vector<DraftUse> uses = MatchDrafts(drafts, manifest);

  std::set<const JsonTree*> quantised;
  std::set<std::string_view> roles;
  for (const DraftUse& use : uses) {
    WL_RETURN_IF_ERROR(CheckParts(use, quantization));
    const RuleDraft& draft = *use.draft;
    if (draft.kind != Kind::kPart) continue;
    if (!(*draft.part)["plain"].is_true()) quantised.insert(draft.module);
    if (IsWeights(draft)) roles.insert((*draft.module)["role"].text);
  }
  WL_RETURN_IF_ERROR(CheckLayers(uses, config));
  WL_RETURN_IF_ERROR(CheckCoverage(uses, family, format, model_settings, format_settings));
  WL_RETURN_IF_ERROR(CheckWholeModel(uses, family, config, tied));
  // Whichever of the two is stored then serves as both.
  const bool one_for_both = tied && roles.contains("embedding") != roles.contains("head");

  v1::Layout layout;
  layout.set_version(1);
  for (const char* axis : {"tp", "ep", "pp"}) layout.add_optional_axes(axis);
  for (const DraftUse& use : uses) {
    const JsonTree* module = use.draft->module;
    const auto is_scalar = [](const StoredTensor* one) { return ElementCount(one->shape) == 1; };
    const DraftFacts facts = {
        .quantised = quantised.contains(module),
        .both_ends = one_for_both && module != nullptr && (*module)["role"].present(),
        .scalars = std::ranges::all_of(use.tensors, is_scalar)};
    WL_ASSIGN_OR_RETURN(*layout.add_rules(), drafter.Finish(*use.draft, facts));
    WL_RETURN_IF_ERROR(CheckShapes(use, *layout.rules().rbegin(), facts.quantised));
  }
  return layout;
}

}  // namespace

absl::StatusOr<v1::Layout> FamilyLayout(Storage& storage, const std::string& checkpoint,
                                        const Manifest& manifest) {
  WL_ASSIGN_OR_RETURN(const ConfigFile file, ReadConfigFile(storage, checkpoint));
  const auto refuse = [&](const auto&... cause) {
    return Refusal("the layout tp cannot split this checkpoint: ", Printable(file.path), " ",
                   cause..., "; give a rule file as the layout instead (see docs/layouts.md)");
  };
  if (!file.bytes.has_value()) return refuse("is missing");
  const absl::StatusOr<JsonTree> config = ParseJsonTree(*file.bytes);
  if (IsOverLimit(config.status())) return Annotate(config.status(), Printable(file.path));
  if (!config.ok()) {
    return refuse("cannot be read: ", config.status().message(),
                  "; JSON has no comments or trailing commas");
  }
  absl::StatusOr<v1::Layout> layout = LayoutFor(*config, manifest);
  if (!layout.ok()) return refuse(layout.status().message());
  return layout;
}

}  // namespace weightlift
