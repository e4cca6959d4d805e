#include "loader/family/coverage.h"

#include <algorithm>
#include <map>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "loader/base/status.h"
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

// Without its scales, nothing would keep a cut out of a weight's blocks.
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
    return Refusal("says that quantised weights have ", Quote(part["match"].text), ", but ",
                   lacking[draft->module], " of those like ", Quote(tensors[0]->name), " lack it");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckCoverage(const std::vector<DraftUse>& uses, const JsonTree& family,
                           const JsonTree& format, const ConfigReader& model,
                           const ConfigReader& quantization) {
  WL_RETURN_IF_ERROR(CheckLayerCount(uses, family, model));
  for (const JsonTree& group : family["groups"].items)
    WL_RETURN_IF_ERROR(CheckGroup(uses, group, model));
  for (const JsonTree& part : format["tensors"].items) {
    const bool applies = !part["if"].present() || quantization.Given(part["if"].text).present();
    if (applies && part["required"].is_true()) WL_RETURN_IF_ERROR(CheckScales(uses, part));
  }
  return absl::OkStatus();
}

}  // namespace weightlift
