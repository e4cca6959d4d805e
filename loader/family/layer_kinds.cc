#include "loader/family/layer_kinds.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "loader/checkpoint/messages.h"

namespace weightlift {
namespace {

// Bounded, since each kind has rules of its own, whose patterns spell out its layers' numbers.
constexpr uint64_t kMaxUnequalLayers = 256;
constexpr size_t kMaxLayerKinds = 8;

absl::StatusOr<bool> IsExcepted(const JsonTree& exception, const ConfigReader& model,
                                uint64_t layer, uint64_t layers) {
  if (exception["unless"].present() && model.Given(exception["unless"].text).present()) {
    return false;
  }
  if (exception["if"].present()) {
    WL_ASSIGN_OR_RETURN(const bool set, model.Flag(exception["if"].text));
    if (!set) return false;
  }
  if (exception["last"].present()) {
    WL_ASSIGN_OR_RETURN(const uint64_t last, model.Size(exception["last"].text, 0));
    if (layer + last < layers) return false;
  }
  if (!exception["layer_type"].present()) return true;
  const JsonTree& types = model.Given("layer_types");
  if (types.kind != JsonTree::Kind::kList || types.items.size() != layers) {
    return Refusal("has no ", model.Path("layer_types"), " that lists its ",
                   Count(layers, "layer"));
  }
  return types.items[layer].text == exception["layer_type"].text;
}

// Reads the sizes that the config gives layer by layer, under numbers that may have leading zeros.
absl::Status ReadOwnSizes(const JsonTree& per_layer, const ConfigReader& model,
                          std::vector<LayerKind>& layers) {
  if (!per_layer.present()) return absl::OkStatus();
  const std::string& field = per_layer["in"].text;
  std::vector<const JsonTree*> entries(layers.size());
  for (const JsonTree& entry : model.Given(field).items) {
    size_t layer = 0;
    if (!std::ranges::all_of(entry.key, absl::ascii_isdigit) ||
        !absl::SimpleAtoi(entry.key, &layer) || layer >= layers.size()) {
      return Refusal("has ", Quote(entry.key), " in ", model.Path(field),
                     ", which is not the number of a layer");
    }
    entries[layer] = &entry;
  }
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    if (entries[layer] == nullptr) continue;
    for (const JsonTree& name : per_layer["sizes"].items) {
      if (!(*entries[layer])[name.text].present()) continue;
      WL_ASSIGN_OR_RETURN(
          layers[layer].sizes[name.text],
          model.Size(absl::StrCat(field, ".", entries[layer]->key, ".", name.text)));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<LayerKind>> FindLayerKinds(const JsonTree& family,
                                                      const ConfigReader& model) {
  std::vector<LayerKind> kinds;
  if (!family["exceptions"].present() && !family["per_layer"].present()) return kinds;
  WL_ASSIGN_OR_RETURN(const uint64_t count, model.Size(family["layers"].text));
  if (count > kMaxUnequalLayers) {
    return Refusal("gives ", Count(count, "layer"), ", more than ", kMaxUnequalLayers);
  }
  std::vector<LayerKind> layers(count);
  for (uint64_t layer = 0; layer < count; ++layer) {
    for (const JsonTree& exception : family["exceptions"].items) {
      WL_ASSIGN_OR_RETURN(const bool applies, IsExcepted(exception, model, layer, count));
      if (!applies) continue;
      for (const JsonTree& value : exception["values"].items) {
        WL_ASSIGN_OR_RETURN(layers[layer].sizes[value.key], model.Size(value.text));
      }
      for (const JsonTree& name : exception["lacks"].items) layers[layer].lacks.insert(name.text);
    }
  }
  WL_RETURN_IF_ERROR(ReadOwnSizes(family["per_layer"], model, layers));
  for (uint64_t layer = 0; layer < count; ++layer) {
    LayerKind& own = layers[layer];
    if (own.sizes.empty() && own.lacks.empty()) continue;
    auto kind = std::ranges::find_if(kinds, [&](const LayerKind& other) {
      return other.sizes == own.sizes && other.lacks == own.lacks;
    });
    if (kind == kinds.end()) kind = kinds.insert(kind, std::move(own));
    kind->numbers.push_back(layer);
  }
  if (kinds.size() <= kMaxLayerKinds) return kinds;
  return Refusal("describes ", kinds.size(), " kinds of layer, more than ", kMaxLayerKinds);
}

}  // namespace weightlift
