#include "loader/layout/boxes.h"

#include <algorithm>
#include <map>
#include <optional>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "loader/layout/casting.h"

namespace weightlift {
namespace {

bool LiesWithin(const TensorBox& box, const Dims& shape) {
  if (box.origin.size() != shape.size() || box.extent.size() != shape.size()) return false;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (box.origin[dim] > shape[dim] || box.extent[dim] > shape[dim] - box.origin[dim])
      return false;
  }
  return true;
}

absl::StatusOr<View> ViewOf(const internal::Boxes::Box& given, const StoredTensor& tensor) {
  const std::optional<DType> dtype = ParseDType(given.dtype());
  if (!dtype.has_value() ||
      (*dtype != tensor.dtype && !(IsCastable(*dtype) && IsCastable(tensor.dtype)))) {
    return absl::InvalidArgumentError(
        absl::StrCat("cannot cast ", DTypeName(tensor.dtype), " to ", Printable(given.dtype())));
  }
  View view{.box = {{given.offsets().begin(), given.offsets().end()},
                    {given.shape().begin(), given.shape().end()}},
            .strides = {given.strides().begin(), given.strides().end()},
            .dtype = *dtype};
  if (!LiesWithin(view.box, tensor.shape)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the shard of shape ", FormatDims(view.box.extent), " at ", FormatDims(view.box.origin),
        " does not lie within ", FormatDims(tensor.shape)));
  }
  if (view.strides.empty()) return view;
  bool sound = view.strides.size() == tensor.shape.size();
  for (size_t dim = 0; sound && dim < view.strides.size(); ++dim) {
    sound = view.strides[dim] > 0 || view.box.extent[dim] <= 1;
  }
  if (sound) return view;
  return absl::InvalidArgumentError(absl::StrCat("a view of shape ", FormatDims(view.box.extent),
                                                 " cannot have the strides ",
                                                 FormatDims(view.strides)));
}

absl::StatusOr<ShardSpec> SpecOfViews(const internal::Boxes::Kind& kind,
                                      const StoredTensor& tensor) {
  ShardSpec spec{.dtype = tensor.dtype, .shape = tensor.shape};
  for (const internal::Boxes::Shard& shard : kind.shards()) {
    std::vector<View>& views = spec.views.emplace_back();
    for (const internal::Boxes::Box& box : shard.boxes()) {
      WL_ASSIGN_OR_RETURN(View view, ViewOf(box, tensor));
      view.index = views.size();
      if (view.dtype != tensor.dtype && (spec.dtype == tensor.dtype || view.dtype == DType::kF16)) {
        spec.dtype = view.dtype;
      }
      views.push_back(std::move(view));
    }
  }
  return spec;
}

}  // namespace

internal::Boxes JoinBoxes(const Manifest& manifest, std::span<const internal::Boxes> parts) {
  internal::Boxes joined;
  std::map<uint32_t, std::vector<int>> kinds_by_tensor;  // In each part, or -1.
  for (size_t part = 0; part < parts.size(); ++part) {
    joined.set_devices(joined.devices() + parts[part].devices());
    for (int kind = 0; kind < parts[part].kinds_size(); ++kind) {
      for (const uint32_t tensor : parts[part].kinds(kind).tensors()) {
        if (tensor >= manifest.tensors().size()) continue;
        kinds_by_tensor.try_emplace(tensor, parts.size(), -1).first->second[part] = kind;
      }
    }
  }
  absl::flat_hash_map<std::tuple<DType, Dims, std::vector<int>>, internal::Boxes::Kind*> known;
  for (const auto& [index, kinds] : kinds_by_tensor) {
    const StoredTensor& tensor = manifest.tensors()[index];
    internal::Boxes::Kind*& kind = known[{tensor.dtype, tensor.shape, kinds}];
    if (kind == nullptr) {
      kind = joined.add_kinds();
      for (size_t part = 0; part < parts.size(); ++part) {
        if (kinds[part] >= 0) {
          kind->mutable_shards()->MergeFrom(parts[part].kinds(kinds[part]).shards());
        } else {
          for (uint32_t device = 0; device < parts[part].devices(); ++device) kind->add_shards();
        }
      }
    }
    kind->add_tensors(index);
  }
  return joined;
}

absl::StatusOr<Sharding> ApplyBoxes(const Manifest& manifest, const internal::Boxes& boxes,
                                    uint64_t devices) {
  const auto& tensors = manifest.tensors();
  Sharding sharding;
  for (const internal::Boxes::Kind& kind : boxes.kinds()) {
    const auto fits = [&](uint32_t index) {
      return index < tensors.size() && tensors[index].dtype == tensors[kind.tensors(0)].dtype &&
             tensors[index].shape == tensors[kind.tensors(0)].shape;
    };
    if (kind.tensors().empty() || !std::ranges::all_of(kind.tensors(), fits) ||
        std::cmp_not_equal(kind.shards_size(), devices)) {
      return absl::InvalidArgumentError("the boxes are not of this checkpoint and these devices");
    }
    const StoredTensor& first = tensors[kind.tensors(0)];
    absl::StatusOr<ShardSpec> spec = SpecOfViews(kind, first);
    if (!spec.ok()) return Annotate(spec.status(), Quote(first.name));
    for (const uint32_t tensor : kind.tensors()) {
      sharding.targets.push_back({tensor, static_cast<uint32_t>(sharding.shard_specs.size())});
    }
    sharding.shard_specs.push_back(*std::move(spec));
  }
  std::ranges::sort(sharding.targets, {}, &Target::tensor);
  const auto twice = std::ranges::adjacent_find(sharding.targets, {}, &Target::tensor);
  if (twice != sharding.targets.end()) {
    return absl::InvalidArgumentError(Quote(tensors[twice->tensor].name) + " is listed twice");
  }
  sharding.skipped = tensors.size() - sharding.targets.size();
  return sharding;
}

}  // namespace weightlift
