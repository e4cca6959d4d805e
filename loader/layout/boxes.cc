#include "loader/layout/boxes.h"

#include <optional>
#include <string_view>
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

absl::StatusOr<ShardSpec> ShardSpecOf(const internal::Boxes::Kind& kind, uint64_t devices) {
  const std::optional<DType> dtype = ParseDType(kind.dtype());
  if (!dtype.has_value() || std::cmp_not_equal(kind.boxes_size(), devices)) {
    return absl::InvalidArgumentError("it needs a known dtype, and an entry for each device");
  }
  const std::optional<DType> result = kind.cast_to().empty() ? dtype : ParseDType(kind.cast_to());
  if (!result.has_value() || (result != dtype && !(IsCastable(*dtype) && IsCastable(*result)))) {
    return absl::InvalidArgumentError(
        absl::StrCat("cannot cast ", kind.dtype(), " to ", Printable(kind.cast_to())));
  }
  ShardSpec spec{.dtype = *result, .shape = {kind.shape().begin(), kind.shape().end()}};
  for (const internal::Boxes::Box& given : kind.boxes()) {
    std::optional<TensorBox>& box = spec.boxes.emplace_back();
    if (!given.wanted()) continue;
    box = {{given.offsets().begin(), given.offsets().end()},
           {given.shape().begin(), given.shape().end()}};
    if (LiesWithin(*box, spec.shape)) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("the shard of shape ", FormatDims(box->extent), " at ",
                     FormatDims(box->origin), " does not lie within ", FormatDims(spec.shape)));
  }
  return spec;
}

}  // namespace

absl::StatusOr<Sharding> ApplyBoxes(const Manifest& manifest, const internal::Boxes& boxes,
                                    uint64_t devices) {
  Sharding sharding;
  absl::flat_hash_map<std::string_view, uint32_t> shard_specs;
  std::vector<std::string_view> stored_types;  // By shard spec.
  for (const internal::Boxes::Kind& kind : boxes.kinds()) {
    if (kind.names().empty()) continue;
    for (const std::string& name : kind.names()) {
      if (shard_specs.try_emplace(name, sharding.shard_specs.size()).second) continue;
      return absl::InvalidArgumentError(absl::StrCat(Quote(name), " is listed twice"));
    }
    absl::StatusOr<ShardSpec> spec = ShardSpecOf(kind, devices);
    if (!spec.ok()) return Annotate(spec.status(), Quote(kind.names(0)));
    sharding.shard_specs.push_back(*std::move(spec));
    stored_types.push_back(kind.dtype());
  }
  for (uint32_t i = 0; i < manifest.tensors().size(); ++i) {
    const StoredTensor& tensor = manifest.tensors()[i];
    const auto wanted = shard_specs.extract(tensor.name);
    if (wanted.empty()) continue;
    const ShardSpec& spec = sharding.shard_specs[wanted.mapped()];
    const std::string_view stored_type = stored_types[wanted.mapped()];
    if (stored_type != DTypeName(tensor.dtype) || spec.shape != tensor.shape) {
      return absl::InvalidArgumentError(absl::StrCat(
          Quote(tensor.name), " is ", DTypeName(tensor.dtype), " ", FormatDims(tensor.shape),
          " in the checkpoint, not ", stored_type, " ", FormatDims(spec.shape)));
    }
    sharding.targets.push_back({.tensor = i, .spec = wanted.mapped()});
  }
  sharding.skipped = manifest.tensors().size() - sharding.targets.size();
  if (shard_specs.empty()) return sharding;
  return absl::InvalidArgumentError(
      absl::StrCat("the checkpoint has no tensor ", Quote(shard_specs.begin()->first)));
}

}  // namespace weightlift
