#include "worker/client/shard_table.h"

#include <algorithm>
#include <optional>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "loader/checkpoint/dtype.h"
#include "weightlift/v1/attach.pb.h"

namespace weightlift {
namespace {

using Numbers = std::span<const uint64_t>;

Numbers Span(const google::protobuf::RepeatedField<uint64_t>& field) {
  return {field.data(), static_cast<size_t>(field.size())};
}

// `unit` times the number of elements. Nothing if that overflows.
std::optional<uint64_t> Volume(Numbers shape, uint64_t unit = 1) {
  if (std::ranges::find(shape, 0U) != shape.end()) return 0;
  for (const uint64_t length : shape) {
    if (__builtin_mul_overflow(unit, length, &unit)) return std::nullopt;
  }
  return unit;
}

bool Within(Numbers offsets, Numbers shape, Numbers whole) {
  if (offsets.size() != whole.size() || shape.size() != whole.size()) return false;
  for (size_t i = 0; i < whole.size(); ++i) {
    if (shape[i] > whole[i] || offsets[i] > whole[i] - shape[i]) return false;
  }
  return true;
}

// What is wrong with a shard's geometry, if anything.
std::string_view Flaw(const AttachedShard& shard) {
  if (shard.global_shape.size() != shard.shape.size() ||
      shard.global_offsets.size() != shard.shape.size()) {
    return "its shapes and offsets differ in rank";
  }
  std::optional<uint64_t> uncovered = Volume(shard.shape);
  if (!uncovered) return "its shape overflows";
  // A newer worker may know more types.
  if (const std::optional<DType> dtype = ParseDType(shard.dtype)) {
    const std::optional<uint64_t> bits = Volume(shard.shape, DTypeBits(*dtype));
    if (!bits || CeilDiv(*bits, 8) != shard.bytes) return "its shape and its bytes disagree";
  }
  for (const AttachedBox& box : shard.boxes) {
    if (!Within(box.local_offsets, box.shape, shard.shape) ||
        !Within(box.global_offsets, box.shape, shard.global_shape)) {
      return "a box is out of bounds";
    }
    if (*Volume(box.shape) > *uncovered) return "its boxes overlap";
    *uncovered -= *Volume(box.shape);
  }
  return *uncovered == 0 ? "" : "its boxes do not cover it";
}

absl::StatusOr<uint64_t> TotalBytes(Numbers buffers, DeviceKind kind) {
  uint64_t total = 0;
  for (const uint64_t bytes : buffers) {
    if (bytes == 0 || bytes % BufferGranularity(kind) != 0 ||
        __builtin_add_overflow(total, bytes, &total)) {
      return absl::InternalError(absl::StrCat("a buffer of ", bytes, " bytes cannot be mapped"));
    }
  }
  return total;
}

}  // namespace

absl::StatusOr<ShardTable> ShardTable::Read(const v1::AttachResponse& response, DeviceKind kind) {
  WL_ASSIGN_OR_RETURN(const uint64_t total, TotalBytes(Span(response.buffers()), kind));
  ShardTable table;
  table.response_ = &response;

  std::vector<AttachedShard> forms;
  std::vector<std::string_view> flaws;
  for (const v1::AttachResponse::Form& form : response.forms()) {
    std::vector<AttachedBox>& boxes = table.boxes_.emplace_back();
    for (const v1::AttachResponse::Box& box : form.boxes()) {
      boxes.push_back({Span(box.global_offsets()), Span(box.local_offsets()), Span(box.shape())});
    }
    forms.push_back({.dtype = form.dtype(),
                     .shape = Span(form.shape()),
                     .global_shape = Span(form.global_shape()),
                     .global_offsets = Span(form.global_offsets()),
                     .boxes = boxes,
                     .bytes = form.bytes()});
    flaws.push_back(Flaw(forms.back()));
  }

  table.shards_.reserve(response.shards_size());
  table.by_name_.reserve(response.shards_size());
  for (const v1::AttachResponse::Shard& shard : response.shards()) {
    const auto refuse = [&](std::string_view why) {
      return absl::InternalError(absl::StrCat("shard ", Quote(shard.name()), ": ", why));
    };
    if (shard.form() >= forms.size()) return refuse("its form is missing");
    if (!flaws[shard.form()].empty()) return refuse(flaws[shard.form()]);
    const uint64_t bytes = forms[shard.form()].bytes;
    if (bytes > 0 && (bytes > total || shard.offset() > total - bytes)) {
      return refuse("it lies outside the buffers");
    }
    if (!table.by_name_.emplace(shard.name(), table.shards_.size()).second) {
      return refuse("it is listed twice");
    }
    table.shards_.emplace_back(forms[shard.form()]).name = shard.name();
  }
  return table;
}

void ShardTable::Locate(Address buffers) {
  for (int i = 0; i < response_->shards_size(); ++i) {
    if (shards_[i].bytes == 0) continue;
    shards_[i].data = reinterpret_cast<void*>(buffers + response_->shards(i).offset());
  }
}

const AttachedShard* ShardTable::Find(std::string_view name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : &shards_[found->second];
}

}  // namespace weightlift
