#include "loader/layout/splitting.h"

#include <algorithm>
#include <set>
#include <string_view>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/numeric/int128.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "base/units.h"
#include "loader/checkpoint/messages.h"

namespace weightlift {
namespace {

// Limits on the axis sizes that a refusal suggests.
constexpr uint32_t kLargestSize = 1024;
constexpr size_t kMostSizes = 24;

using FindAxis = absl::FunctionRef<MeshAxis(const std::string&)>;

std::string NameSegment(const DimSplit& split) {
  return absl::StrCat(split.segments.size() > 1 ? "a segment of " : "", "dimension ", split.dim);
}

absl::Status CheckGranules(const DimSplit& split, bool even) {
  const uint64_t ways = split.Ways();
  for (const uint64_t segment : split.segments) {
    if (segment % split.granule != 0) {
      return Refusal(NameSegment(split), " has ", Count(segment, "element"),
                     ", so a cut would fall inside a granule of ", split.granule,
                     "; use a granule that divides it");
    }
    const uint64_t granules = segment / split.granule;
    if (!even || granules % ways == 0 || (split.repeat && ways % granules == 0)) continue;
    return Refusal(NameSegment(split), " has ",
                   split.granule == 1 ? Count(granules, "element")
                                      : absl::StrCat(Count(granules, "granule"),
                                                     " (such as heads) of ", split.granule),
                   ", which ", ways, " devices cannot share equally");
  }
  return absl::OkStatus();
}

absl::Status CheckBlocks(DimSplit split) {
  if (split.block == 1) return absl::OkStatus();
  uint32_t ways = 1;  // As if the mesh had no other axes.
  for (MeshAxis& axis : split.axes) axis.stride = std::exchange(ways, ways * axis.size);
  uint64_t start = 0;
  for (const uint64_t segment : split.segments) {
    if (segment > 0 && start % split.block != 0) {
      return Refusal(NameSegment(split), " starts at ", start, ", inside a block of ", split.block);
    }
    for (uint32_t device = 0; device < ways; ++device) {
      const DimSlice chunk = split.SliceOf(segment, device);
      if (chunk.size == 0 || chunk.begin % split.block == 0) continue;
      return Refusal(NameSegment(split), " stands for ", Count(segment, "element"), "; over ", ways,
                     " devices they are ", split.SliceOf(segment, 0).size,
                     " each, which blocks of ", split.block, " do not divide");
    }
    start += segment;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<uint64_t>> SegmentsOf(const TensorKind& kind, const v1::Split& given,
                                                 const DimSplit& split) {
  const uint64_t stored = kind.shape[split.dim];
  std::vector<uint64_t> segments(given.segments().begin(), given.segments().end());
  if (segments.empty()) {
    if (stored > UINT64_MAX / split.block) return Refusal("its 'block' is too large");
    if (kind.seams.dim == split.dim) segments = kind.seams.sizes;
    if (segments.empty()) segments = {stored};
    for (uint64_t& segment : segments) segment *= split.block;
  }
  absl::uint128 total = 0;
  for (const uint64_t segment : segments) total += segment;
  const absl::uint128 blocks = (total + split.block - 1) / split.block;
  if (blocks == stored && total <= UINT64_MAX) return segments;
  return Refusal("the segments add up to ", total,
                 split.block == 1 ? "" : absl::StrCat(", or ", blocks, " blocks of ", split.block),
                 ", but dimension ", split.dim, " has ", Count(stored, "element"));
}

absl::StatusOr<ShardSpec> ShardSpecOfKind(const TensorKind& kind, FindAxis find) {
  ShardSpec spec{.dtype = kind.dtype, .shape = kind.shape};
  std::set<uint32_t> dims;
  for (const v1::Split& given : kind.rule->split()) {
    DimSplit split{.granule = given.has_granule() ? given.granule() : 1,
                   .block = given.has_block() ? given.block() : 1,
                   .repeat = given.repeat()};
    WL_ASSIGN_OR_RETURN(split.dim, ResolveDim(given.dim(), kind.shape.size()));
    if (!dims.insert(split.dim).second) {
      return Refusal("dimension ", split.dim, " is split twice; list both axes in one split");
    }
    WL_ASSIGN_OR_RETURN(split.segments, SegmentsOf(kind, given, split));
    for (const std::string& name : given.axes()) {
      if (const MeshAxis axis = find(name); axis.size > 1) split.axes.push_back(axis);
    }
    if (split.axes.empty()) continue;
    WL_RETURN_IF_ERROR(CheckGranules(split, given.even() || given.repeat()));
    WL_RETURN_IF_ERROR(CheckBlocks(split));
    spec.splits.push_back(std::move(split));
  }
  return spec;
}

// The sizes of `axis` that suit all `kinds`, with the other axes as they are.
std::vector<uint32_t> SizesThatWork(const std::vector<TensorKind>& kinds, const Mesh& mesh,
                                    const std::string& axis) {
  std::vector<const TensorKind*> order;
  order.reserve(kinds.size());
  for (const TensorKind& kind : kinds) order.push_back(&kind);
  std::vector<uint32_t> sizes;
  for (uint32_t size = 1; size <= kLargestSize && sizes.size() <= kMostSizes; ++size) {
    const auto find = [&](const std::string& name) {
      return name == axis ? MeshAxis{.size = size} : mesh.Find(name).value_or(MeshAxis{});
    };
    const auto failed =
        std::ranges::find_if(order, [&](auto* kind) { return !ShardSpecOfKind(*kind, find).ok(); });
    if (failed == order.end()) {
      sizes.push_back(size);
    } else {
      std::rotate(order.begin(), failed, failed + 1);  // It is likely to fail the next size too.
    }
  }
  return sizes;
}

std::string SuggestSizes(const std::vector<TensorKind>& kinds, const Mesh& mesh,
                         const v1::Rule& rule) {
  for (const v1::Split& split : rule.split()) {
    for (const std::string& axis : split.axes()) {
      std::vector<uint32_t> sizes = SizesThatWork(kinds, mesh, axis);
      if (sizes.empty()) continue;
      const bool more = sizes.size() > kMostSizes;
      if (more) sizes.pop_back();
      return absl::StrCat("; the ", Printable(axis), " sizes that work are ",
                          absl::StrJoin(sizes, ", "), more ? " and more" : "");
    }
  }
  return "";
}

}  // namespace

absl::StatusOr<std::vector<ShardSpec>> SplitKinds(const std::vector<TensorKind>& kinds,
                                                  const Mesh& mesh) {
  const auto find = [&](const std::string& name) { return mesh.Find(name).value_or(MeshAxis{}); };
  std::vector<ShardSpec> shard_specs;
  for (const TensorKind& kind : kinds) {
    absl::StatusOr<ShardSpec> spec = ShardSpecOfKind(kind, find);
    if (!spec.ok()) {
      return Refusal(kind.context, ": ", spec.status().message(),
                     SuggestSizes(kinds, mesh, *kind.rule));
    }
    shard_specs.push_back(*std::move(spec));
  }
  return shard_specs;
}

}  // namespace weightlift
