#include "loader/save/merge.h"

#include <algorithm>
#include <memory>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "base/json_tree.h"
#include "base/limits.h"
#include "base/status.h"
#include "loader/checkpoint/messages.h"
#include "loader/checkpoint/tiling.h"
#include "loader/family/precision.h"
#include "loader/layout/casting.h"
#include "loader/live/live_storage.h"
#include "loader/plan/spec.h"

namespace weightlift {
namespace {

using Held = internal::HeldTensors;

Dims DimsOf(const google::protobuf::RepeatedField<uint64_t>& numbers) {
  return {numbers.begin(), numbers.end()};
}

// Adds the ranks' tensors to a MergedTensors, rank by rank.
class Merger {
 public:
  explicit Merger(std::vector<SavedTensor>& tensors) : tensors_(tensors) {}

  absl::Status Add(uint32_t rank, const Held::Tensor& held) {
    const std::optional<DType> dtype = ParseDType(held.dtype());
    if (!dtype.has_value()) return Refusal("its dtype ", Quote(held.dtype()), " is unknown");
    const auto [known, is_new] = numbers_.try_emplace(held.name(), tensors_.size(), rank);
    const auto [number, first_rank] = known->second;
    if (is_new) {
      if (held.name() == "__metadata__") return Refusal("safetensors keeps that name for itself");
      WL_RETURN_IF_ERROR(CheckLimit("its name", held.name().size(), kMaxNameBytes, "bytes"));
      tensors_.push_back({held.name(), *dtype, *dtype, held.keeps_dtype(), DimsOf(held.shape())});
    }
    SavedTensor& tensor = tensors_[number];
    if (tensor.held != dtype || tensor.shape != DimsOf(held.shape())) {
      return Refusal("it is ", DTypeName(tensor.held), " ", FormatDims(tensor.shape), " on rank ",
                     first_rank, ", but ", held.dtype(), " ", FormatDims(DimsOf(held.shape())),
                     " on rank ", rank, kOwnKeys);
    }
    for (const Held::Box& box : held.boxes()) WL_RETURN_IF_ERROR(AddBox(rank, number, box));
    return absl::OkStatus();
  }

 private:
  static constexpr std::string_view kOwnKeys =
      "; make it a DTensor if it is sharded, broadcast it if it should be the same, or else give "
      "each rank's a key of its own";

  absl::Status AddBox(uint32_t rank, size_t number, const Held::Box& box) {
    SavedTensor& tensor = tensors_[number];
    const auto [known, is_new] = parts_.try_emplace(
        std::tuple(number, DimsOf(box.origin()), DimsOf(box.shape())), tensor.parts.size(), &box);
    const auto [index, first] = known->second;
    if (is_new) tensor.parts.push_back({DimsOf(box.origin()), DimsOf(box.shape())});
    std::vector<SavedTensor::Part::Copy>& copies = tensor.parts[index].copies;
    if (box.sample() == first->sample()) {
      copies.push_back({rank, box.offset()});
    } else if (box.mesh() == 0 || box.mesh() != first->mesh()) {
      return Refusal("ranks ", copies.front().rank, " and ", rank,
                     " hold other values under that key", kOwnKeys);
    }
    return absl::OkStatus();
  }

  std::vector<SavedTensor>& tensors_;
  // Each tensor's number, and the first rank that has it.
  absl::flat_hash_map<std::string_view, std::pair<size_t, uint32_t>> numbers_;
  // Each part's index in its tensor, and its first copy.
  absl::flat_hash_map<std::tuple<size_t, Dims, Dims>, std::pair<size_t, const Held::Box*>> parts_;
};

absl::Status ChooseTypes(const std::string& dtype, const std::string& config,
                         MergedTensors& merged) {
  WL_ASSIGN_OR_RETURN(const std::optional<DType> target, ParseCastType(dtype));
  if (!target.has_value()) return absl::OkStatus();
  std::vector<StoredTensor> castable;
  absl::flat_hash_map<std::string_view, SavedTensor*> by_name;
  for (SavedTensor& tensor : merged.tensors) {
    if (tensor.keeps_dtype) continue;
    castable.push_back(tensor.AsSource());
    by_name[tensor.name] = &tensor;
  }
  WL_ASSIGN_OR_RETURN(Manifest manifest, Manifest::Create(merged.live_files, std::move(castable)));
  v1::LoadSpec spec;
  spec.set_checkpoint(kLivePath);
  spec.set_dtype(dtype);
  PlanOptions options;
  if (target != DType::kF32)
    options.keep_f32 = NamesKeptInF32(ParseJsonTree(config).value_or(JsonTree()), *target);
  WL_ASSIGN_OR_RETURN(const Plan plan,
                      MakePlan(std::make_shared<const Manifest>(std::move(manifest)), spec,
                               {HostShape()}, std::move(options)));
  for (uint32_t i = 0; i < plan.sharding().targets.size(); ++i) {
    SavedTensor& tensor = *by_name[plan.TensorOf(i).name];
    if (IsCastable(tensor.held)) tensor.stored = plan.ShardSpecOf(i).dtype;
  }
  for (const uint32_t i : plan.sharding().kept_f32)
    merged.kept_f32.push_back(plan.TensorOf(i).name);
  return absl::OkStatus();
}

}  // namespace

StoredTensor SavedTensor::AsSource() const {
  StoredTensor source{name, held == DType::kF4 ? DType::kU8 : held, shape};
  for (const Part& part : parts) {
    source.pieces.push_back(
        {part.copies.front().rank, part.copies.front().offset, part.origin, part.shape});
  }
  return source;
}

absl::StatusOr<MergedTensors> MergeHeld(std::span<const Held> ranks, const std::string& dtype,
                                        const std::string& config, std::string_view verb) {
  MergedTensors merged;
  Merger merger(merged.tensors);
  const auto about = [verb](const absl::Status& status, const std::string& name) {
    return status.ok() ? status : Annotate(status, absl::StrCat("cannot ", verb, " ", Quote(name)));
  };
  for (uint32_t rank = 0; rank < ranks.size(); ++rank) {
    merged.live_files.push_back(LiveFileOf(rank, ranks[rank].bytes()));
    for (const Held::Tensor& held : ranks[rank].tensors())
      WL_RETURN_IF_ERROR(about(merger.Add(rank, held), held.name()));
  }
  if (merged.tensors.empty()) return Refusal("there are no tensors to ", verb);
  WL_RETURN_IF_ERROR(CheckLimit("the save", merged.tensors.size(), kMaxTensors, "tensors"));
  for (const SavedTensor& tensor : merged.tensors) {
    const absl::Status tiled = CheckTiling(tensor.AsSource(), merged.live_files);
    if (tiled.ok()) continue;
    return about(
        Refusal(tiled.message(), "; every rank that holds a shard of it must be in the group"),
        tensor.name);
  }
  WL_RETURN_IF_ERROR(ChooseTypes(dtype, config, merged));
  return merged;
}

}  // namespace weightlift
