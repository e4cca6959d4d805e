#include "loader/family/coverage.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <set>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/log/check.h"
#include "base/status.h"
#include "loader/checkpoint/messages.h"
#include "loader/layout/casting.h"

namespace weightlift {
namespace {

constexpr std::string_view kDigits = "0123456789";

// A name up to the end of its layer's number, or with `expert` up to that of the next number.
std::string_view OwnerOf(std::string_view name, bool expert) {
  size_t end = name.find_first_not_of(kDigits, name.find_first_of(kDigits));
  if (expert) end = name.find_first_not_of(kDigits, name.find_first_of(kDigits, end));
  return name.substr(0, end);
}

// The uses for each kind of layer. All others are under null.
std::map<const LayerKind*, std::vector<DraftUse>> ByLayerKind(const std::vector<DraftUse>& uses) {
  std::map<const LayerKind*, std::vector<DraftUse>> by_kind;
  for (const DraftUse& use : uses) by_kind[use.draft->layers].push_back(use);
  return by_kind;
}

// Each layer or expert that has the group has all of it, and each layer has all experts.
absl::Status CheckGroup(const std::vector<DraftUse>& uses, const JsonTree& group,
                        const ConfigReader& model) {
  const bool experts = group["experts"].present() && !group["stacked"].is_true();
  absl::flat_hash_map<std::string_view, uint64_t> weights;
  for (const auto& [draft, tensors] : uses) {
    if (draft->group != &group || !draft->in_layer() || !IsWeights(*draft)) continue;
    for (const StoredTensor* tensor : tensors) ++weights[OwnerOf(tensor->name, experts)];
  }
  if (weights.empty()) return absl::OkStatus();
  const auto [least, most] = std::ranges::minmax_element(
      weights, {}, [](const auto& one) { return std::pair(one.second, one.first); });
  if (least->second != most->second) {
    return Refusal("describes a model with equal layers, but ", Quote(least->first), " has ",
                   least->second, " of the weights of its ", group.key, " where ",
                   Quote(most->first), " has ", most->second);
  }
  if (!experts) return absl::OkStatus();
  WL_ASSIGN_OR_RETURN(const uint64_t expected, model.Size(group["experts"].text));
  std::map<std::string_view, uint64_t> by_layer;
  for (const auto& [expert, count] : weights) ++by_layer[OwnerOf(expert, false)];
  for (const auto& [layer, found] : by_layer) {
    if (found >= expected) continue;
    return Refusal("gives ", Count(expected, "expert"), ", but ", Quote(layer), " has ", found);
  }
  return absl::OkStatus();
}

absl::Status CheckLayerCount(const std::vector<DraftUse>& uses, const JsonTree& family,
                             const ConfigReader& model) {
  absl::flat_hash_set<std::string_view> layers;
  for (const auto& [draft, tensors] : uses) {
    if (draft->stage != RuleDraft::Stage::kLayer || !IsWeights(*draft)) continue;
    for (const StoredTensor* tensor : tensors) layers.insert(OwnerOf(tensor->name, false));
  }
  WL_ASSIGN_OR_RETURN(const uint64_t expected, model.Size(family["layers"].text));
  if (layers.size() >= expected) return absl::OkStatus();
  return Refusal("gives ", Count(expected, "layer"), ", but the checkpoint has ", layers.size());
}

// Layers with the same groups of split modules have the same weights in their other modules, and
// none has only some of another's groups.
absl::Status CheckLayersAlike(const std::vector<DraftUse>& uses, uint64_t expected_layers) {
  struct Layer {
    std::set<std::string_view> groups;
    std::set<std::string_view> replicated;  // Modules, by their names within the layer.
  };
  std::set<std::string_view> optional;
  for (const DraftUse& use : uses) {
    const LayerKind* kind = use.draft->layers;
    if (kind != nullptr) optional.insert(kind->lacks.begin(), kind->lacks.end());
  }
  std::map<std::string_view, Layer> layers;
  for (const auto& [draft, tensors] : uses) {
    if (draft->stage != RuleDraft::Stage::kLayer) continue;
    for (const StoredTensor* tensor : tensors) {
      const std::string_view name = tensor->name;
      const std::string_view owner = OwnerOf(name, false);
      if (IsWeights(*draft)) layers[owner].groups.insert(draft->group->key);
      if (draft->kind == RuleDraft::Kind::kWhole && name.ends_with("weight")) {
        const std::string_view module =
            name.substr(owner.size() + 1, name.rfind('.') - owner.size() - 1);
        if (optional.contains(module.substr(module.rfind('.') + 1))) continue;
        layers[owner].replicated.insert(module);
      }
    }
  }
  if (layers.size() > expected_layers) return absl::OkStatus();  // Placing them will tell of that.
  // Of the layers that are alike, the first stands for all.
  std::map<std::pair<std::set<std::string_view>, std::set<std::string_view>>, std::string_view>
      kinds;
  for (const auto& [name, layer] : layers)
    kinds.try_emplace({layer.groups, layer.replicated}, name);
  for (const auto& [kind, name] : kinds) {
    for (const auto& [other, other_name] : kinds) {
      if (!std::ranges::includes(other.first, kind.first)) continue;
      std::vector<std::string_view> lacking;
      std::ranges::set_difference(other.first, kind.first, std::back_inserter(lacking));
      std::ranges::set_difference(other.second, kind.second, std::back_inserter(lacking));
      if (lacking.empty()) continue;
      return Refusal("describes a model with equal layers, but ", Quote(name), " lacks the ",
                     Printable(lacking.front()), " that ", Quote(other_name), " has");
    }
  }
  return absl::OkStatus();
}

// Null if the module's weight is not stored.
const StoredTensor* WeightOf(const std::vector<DraftUse>& uses, const JsonTree& module) {
  for (const auto& [draft, tensors] : uses) {
    if (draft->module != &module) continue;
    for (const StoredTensor* tensor : tensors) {
      if (IsWeights(*draft) || tensor->name.ends_with(".weight")) return tensor;
    }
  }
  return nullptr;
}

// Whether the layers of one kind have attention and something after it, and each group in use is
// whole. `kind` is null for the ordinary layers, of which there may be none.
absl::Status CheckLayerModules(const std::vector<DraftUse>& uses, const JsonTree& family,
                               const LayerKind* kind) {
  const auto in_layer = [](const DraftUse& use) {
    return use.draft->stage == RuleDraft::Stage::kLayer;
  };
  if (std::ranges::none_of(uses, in_layer)) return absl::OkStatus();
  bool has_mlp = false;
  for (const JsonTree& group : family["groups"].items) {
    const auto has_weights = [&](const DraftUse& use) {
      return use.draft->group == &group && in_layer(use) && IsWeights(*use.draft);
    };
    if (group.key != "attention" && std::ranges::none_of(uses, has_weights)) continue;
    has_mlp = has_mlp || !group.key.ends_with("attention");
    for (const JsonTree& module : group["modules"].items) {
      if (!module["split"].present() || WeightOf(uses, module) != nullptr) continue;
      if (kind != nullptr && kind->lacks.contains(module["match"].text)) continue;
      return Refusal("describes a model whose layers have the ", group.key, " module ",
                     Quote(module["match"].text), ", but the checkpoint lacks it");
    }
  }
  if (has_mlp) return absl::OkStatus();
  return Refusal(
      "describes a model whose layers have an mlp or experts, but the checkpoint has neither");
}

// A base model's tensors lack the prefix, such as "model.", whatever class its config names.
bool NeedsHead(const JsonTree& config, const StoredTensor& outside_layers, bool has_other_head) {
  if (std::ranges::count(outside_layers.name, '.') < 2) return false;
  const std::vector<JsonTree>& classes = config["architectures"].items;
  if (classes.empty()) return !has_other_head;
  return std::ranges::any_of(classes, [](const JsonTree& name) {
    return name.text.ends_with("ForCausalLM") || name.text.ends_with("LMHeadModel") ||
           name.text.ends_with("ForConditionalGeneration");
  });
}

// Without its scales, nothing would keep a split from falling inside a weight's blocks.
absl::Status CheckScales(const std::vector<DraftUse>& uses, const JsonTree& part) {
  absl::flat_hash_map<const JsonTree*, int64_t> lacking;  // By module.
  for (const auto& [draft, tensors] : uses) {
    if (draft->part == &part) lacking[draft->module] -= std::ssize(tensors);
    if (!IsWeights(*draft)) continue;
    lacking[draft->module] += std::ranges::count_if(tensors, [](const StoredTensor* tensor) {
      return !IsCastable(tensor->dtype) && tensor->dtype != DType::kF64;
    });
  }
  for (const auto& [draft, tensors] : uses) {
    if (!IsWeights(*draft) || lacking[draft->module] <= 0) continue;
    const JsonTree& name = part[part["match"].present() ? "match" : "stacked"];
    return Refusal("says that quantised weights have ", Quote(name.text), ", but ",
                   lacking[draft->module], " of those like ", Quote(tensors[0]->name), " lack it");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckCoverage(const std::vector<DraftUse>& uses, const JsonTree& family,
                           const JsonTree& format, const ConfigReader& model,
                           const ConfigReader& quantization) {
  WL_RETURN_IF_ERROR(CheckLayerCount(uses, family, model));
  for (const auto& [kind, own] : ByLayerKind(uses)) {
    for (const JsonTree& group : family["groups"].items)
      WL_RETURN_IF_ERROR(CheckGroup(own, group, model));
  }
  WL_ASSIGN_OR_RETURN(const uint64_t layers, model.Size(family["layers"].text));
  WL_RETURN_IF_ERROR(CheckLayersAlike(uses, layers));
  for (const JsonTree& part : format["tensors"].items) {
    if (part["required"].is_true() && HasPart(part, quantization))
      WL_RETURN_IF_ERROR(CheckScales(uses, part));
  }
  return absl::OkStatus();
}

absl::Status CheckWholeModel(const std::vector<DraftUse>& uses, const JsonTree& family,
                             const JsonTree& config, bool tied) {
  // With no class, no embedding and no final norm, it is a part that does not claim to be a model.
  const auto is_an_end = [](const DraftUse& use) {
    const JsonTree* group = use.draft->group;
    return group != nullptr && (group->key == "embedding" || group->key == "final");
  };
  if (config["architectures"].items.empty() && std::ranges::none_of(uses, is_an_end)) {
    return absl::OkStatus();
  }
  const auto refuse = [](const JsonTree& module, std::string_view why) {
    return Refusal("describes a model with ", Quote(module["match"].text + ".weight"), why,
                   ", but the checkpoint lacks it");
  };
  const JsonTree* head = nullptr;
  bool has_other_head = false;
  for (const JsonTree& module : family["groups"]["head"]["modules"].items) {
    if (module["role"].text == "head") {
      head = &module;
    } else if (WeightOf(uses, module) != nullptr) {
      has_other_head = true;
    }
  }
  CHECK(head != nullptr);
  const bool has_head = WeightOf(uses, *head) != nullptr;
  const StoredTensor* last = nullptr;
  for (const std::string_view group : {"embedding", "final"}) {
    for (const JsonTree& module : family["groups"][group]["modules"].items) {
      last = WeightOf(uses, module);
      const bool head_serves = tied && has_head && module["role"].text == "embedding";
      if (last == nullptr && !head_serves) return refuse(module, "");
    }
  }
  CHECK(last != nullptr);
  if (!config["architectures"].items.empty()) {
    for (const auto& [kind, own] : ByLayerKind(uses))
      WL_RETURN_IF_ERROR(CheckLayerModules(own, family, kind));
  }
  if (tied || has_head || !NeedsHead(config, *last, has_other_head)) return absl::OkStatus();
  return refuse(*head, ", since tie_word_embeddings is not true");
}

}  // namespace weightlift
