#include "loader/family/drafts.h"

#include <algorithm>
#include <numeric>
#include <string_view>

#include "absl/log/check.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "base/units.h"
#include "loader/checkpoint/messages.h"

namespace weightlift {
namespace {

using Kind = RuleDraft::Kind;
using Stage = RuleDraft::Stage;

constexpr uint64_t kWarnOverBytes = kMiB;
// Bounded, since each extra layer's number is spelled out in a pattern.
constexpr uint64_t kMaxExtraLayers = 64;

Stage StageNamed(std::string_view name) {
  if (name == "first") return Stage::kFirst;
  if (name == "last") return Stage::kLast;
  CHECK_EQ(name, "all");
  return Stage::kAll;
}

v1::Place& AddPlace(v1::Rule& rule, std::string_view axis, std::string_view at) {
  v1::Place& place = *rule.add_place();
  place.set_axis(axis);
  place.add_at(at);
  return place;
}

}  // namespace

bool HasPart(const JsonTree& part, const ConfigReader& quantization) {
  if (part["if"].present() && !quantization.Given(part["if"].text).present()) return false;
  return std::ranges::all_of(part["when"].items,
                             [&](const JsonTree& one) { return quantization.Holds(one); });
}

void RuleDrafter::AddGroup(const JsonTree& group, Stage stage, const std::string& start,
                           std::vector<RuleDraft>& drafts) const {
  const bool stacked = group["stacked"].is_true();
  for (const JsonTree& module : group["modules"].items) {
    const auto add = [&](Kind kind, std::string_view end, const JsonTree* part = nullptr) {
      drafts.push_back({kind, stage,
                        absl::StrCat(start, group["in"].text, module["match"].text, end), &group,
                        &module, part});
    };
    if (!module["split"].present()) {
      add(Kind::kWhole, R"((?:\..*)?)");
      continue;
    }
    if (module["bare"].present()) {
      const JsonTree& part = format_["bare"][module["bare"].text];
      CHECK(part.present()) << module["bare"].text;
      add(Kind::kPart, R"((?:\.weight)?)", &part);
    } else {
      for (const JsonTree& part : format_["tensors"].items) {
        const JsonTree& end = part[stacked ? "stacked" : "match"];
        if (!end.present() || !HasPart(part, quantization_)) continue;
        add(Kind::kPart, absl::StrCat(stacked ? "" : R"(\.)", end.text), &part);
      }
    }
    add(Kind::kStray, "(?:[._].*)?");
  }
  if (group["experts"].present() && !stacked) {
    drafts.push_back({Kind::kUnknown, stage, absl::StrCat(start, group["in"].text, ".*"), &group});
  }
}

void RuleDrafter::AddLayers(Stage stage, const std::string& before, const std::string& numbers,
                            std::vector<RuleDraft>& drafts) const {
  const std::string start = absl::StrCat(before, "(", numbers, R"()\.)");
  for (const JsonTree& group : family_["groups"].items) {
    if (!group["at"].present()) AddGroup(group, stage, start, drafts);
  }
  drafts.push_back({Kind::kUnknown, stage, start + ".*"});
}

absl::StatusOr<std::vector<RuleDraft>> RuleDrafter::Drafts(
    const std::vector<LayerKind>& kinds) const {
  std::vector<RuleDraft> drafts;
  for (const JsonTree& group : family_["groups"].items) {
    if (!group["at"].present()) continue;
    const JsonTree& prefix = group["prefix"].present() ? group["prefix"] : family_["prefix"];
    AddGroup(group, StageNamed(group["at"].text), prefix.text, drafts);
  }
  if (const JsonTree& apart = family_["extra_layer"]; apart.present()) {
    AddLayers(Stage::kExtraLayer, apart.text, R"(\d+)", drafts);
  }
  const std::string before = family_["prefix"].text + family_["layer"].text;
  if (const JsonTree& formula = family_["extra_layers"]; formula.present()) {
    WL_ASSIGN_OR_RETURN(const uint64_t layers, model_.Size(family_["layers"].text));
    WL_ASSIGN_OR_RETURN(const uint64_t extra, model_.Size(formula.text, 0));
    if (extra > kMaxExtraLayers) {
      return Refusal("gives ", formula.text, " as ", extra, ", more than ", kMaxExtraLayers);
    }
    std::vector<uint64_t> numbers(extra);
    std::iota(numbers.begin(), numbers.end(), layers);
    if (extra > 0) AddLayers(Stage::kExtraLayer, before, absl::StrJoin(numbers, "|"), drafts);
  }
  for (const LayerKind& kind : kinds) {
    const size_t first = drafts.size();
    AddLayers(Stage::kLayer, before, absl::StrJoin(kind.numbers, "|"), drafts);
    for (size_t i = first; i < drafts.size(); ++i) drafts[i].layers = &kind;
  }
  AddLayers(Stage::kLayer, before, R"(\d+)", drafts);
  drafts.push_back({Kind::kUnknown, Stage::kAll, ".*"});
  return drafts;
}

absl::Status RuleDrafter::AddSplit(const RuleDraft& draft, bool quantised, v1::Rule& rule) const {
  const JsonTree& module = *draft.module;
  std::string_view side = module["split"].text;
  CHECK(side == "output" || side == "input") << side;
  if ((*draft.group)["transposed"].is_true() && (*draft.part)["transposable"].is_true()) {
    side = side == "output" ? "input" : "output";
  }
  const JsonTree& split_rule = (*draft.part)[side];
  const auto holds = [&](const JsonTree& condition) { return quantization_.Holds(condition); };
  if (!split_rule.present() || std::ranges::any_of(split_rule["whole_if"].items, holds))
    return absl::OkStatus();

  const auto size_or_one = [](const ConfigReader& settings, const JsonTree& formula) {
    return settings.Size(formula.present() ? formula.text : "1");
  };
  const ConfigReader model = draft.layers == nullptr ? model_ : model_.With(draft.layers->sizes);
  const bool has_heads = module["head"].present();
  WL_ASSIGN_OR_RETURN(uint64_t granule, size_or_one(model, module[has_heads ? "head" : "granule"]));
  // Where all of the experts' tensors are cut between the same blocks, ranks may get unequal parts.
  const bool by_blocks = (*draft.group)["stacked"].is_true() && format_["expert_granule"].present();
  if (by_blocks) granule *= std::stoul(format_["expert_granule"].text);
  WL_ASSIGN_OR_RETURN(uint64_t block, size_or_one(quantization_, split_rule["block"]));
  // Where 32 values are stored as 3 elements, the rule counts in thirds of a value.
  WL_ASSIGN_OR_RETURN(uint64_t scale, size_or_one(quantization_, split_rule["stored_as"]));
  const uint64_t common = std::gcd(block, scale);
  block /= common;
  scale /= common;

  v1::Split& split = *rule.add_split();
  split.set_dim(std::stoi(split_rule["dim"].text));
  split.add_axes("tp");
  for (const JsonTree& formula : module["sizes"].items) {
    WL_ASSIGN_OR_RETURN(const uint64_t size, model.Size(formula.text, 0));
    split.add_segments(size * scale);
  }
  if (granule * scale > 1) split.set_granule(granule * scale);
  if (block > 1) split.set_block(block);
  split.set_repeat(module["repeat"].is_true());
  split.set_even(!split.repeat() && (has_heads || (quantised && !by_blocks)));
  return absl::OkStatus();
}

absl::StatusOr<v1::Rule> RuleDrafter::Finish(const RuleDraft& draft, DraftFacts facts) const {
  v1::Rule rule;
  rule.set_match(draft.match);
  if (draft.stage == Stage::kLayer) {
    WL_ASSIGN_OR_RETURN(const uint64_t layers, model_.Size(family_["layers"].text));
    AddPlace(rule, "pp", R"(\1)").set_of(layers);
  } else if (draft.stage != Stage::kAll) {
    v1::Place& place =
        AddPlace(rule, "pp", facts.both_ends || draft.stage == Stage::kFirst ? "0" : "-1");
    if (facts.both_ends) place.add_at("-1");
  }
  if (draft.group != nullptr && (*draft.group)["experts"].present()) {
    WL_ASSIGN_OR_RETURN(const uint64_t experts, model_.Size((*draft.group)["experts"].text));
    if ((*draft.group)["stacked"].is_true()) {
      v1::Split& split = *rule.add_split();
      split.add_axes("ep");
      split.add_segments(experts);
    } else {
      AddPlace(rule, "ep", R"(\2)").set_of(experts);
    }
  }
  if (draft.kind == Kind::kPart && !(facts.scalars && (*draft.part)["per_output"].is_true())) {
    WL_RETURN_IF_ERROR(AddSplit(draft, facts.quantised, rule));
  }
  if (draft.kind == Kind::kUnknown) rule.set_warn_over_bytes(kWarnOverBytes);
  return rule;
}

}  // namespace weightlift
