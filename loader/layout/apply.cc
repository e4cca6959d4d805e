#include "loader/layout/apply.h"

#include <re2/re2.h>
#include <re2/set.h>

#include <algorithm>
#include <set>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/numeric/int128.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "loader/base/status.h"
#include "loader/base/text.h"
#include "loader/base/units.h"
#include "loader/layout/rules.h"

namespace weightlift {
namespace {

constexpr int kNoRule = -1;

template <typename... Parts>
absl::Status Refuse(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

absl::StatusOr<Mesh> MeshFor(const v1::Layout& layout, std::string_view text, uint32_t devices) {
  std::set<std::string> used;
  for (const v1::Rule& rule : layout.rules()) {
    for (const v1::Split& split : rule.split()) {
      used.insert(split.axes().begin(), split.axes().end());
    }
  }
  if (text.empty()) {
    if (used.size() <= 1) return Mesh::OneAxis(used.empty() ? "replicate" : *used.begin(), devices);
    return Refuse("the layout uses the axes ", Printable(absl::StrJoin(used, ", ")),
                  "; give their sizes with --mesh, as in ", Printable(absl::StrJoin(used, "=N,")),
                  "=N");
  }
  WL_ASSIGN_OR_RETURN(Mesh mesh, Mesh::Parse(text, devices));
  for (const std::string& axis : used) {
    if (mesh.Find(axis).has_value()) continue;
    return Refuse("the layout splits over the axis ", Quote(axis), ", which the mesh ", Quote(text),
                  " lacks; add it to --mesh");
  }
  return mesh;
}

absl::Status CheckGranule(const DimSplit& split) {
  for (const uint64_t segment : split.segments) {
    if (segment % split.granule == 0) continue;
    return Refuse(split.segments.size() > 1 ? "a segment of " : "", "dimension ", split.dim,
                  " has ", Count(segment, "element"), ", so a cut would fall inside a granule of ",
                  split.granule, "; use a granule that divides it");
  }
  return absl::OkStatus();
}

absl::StatusOr<Cut> CutByRule(const StoredTensor& tensor, const v1::Rule& rule, const Mesh& mesh) {
  Cut cut{.dtype = tensor.dtype, .shape = tensor.shape};
  const auto rank = static_cast<int64_t>(tensor.shape.size());
  std::set<int64_t> dims;
  for (const v1::Split& given : rule.split()) {
    const int64_t dim = given.dim() < 0 ? given.dim() + rank : given.dim();
    if (dim < 0 || dim >= rank) {
      return Refuse("it has no dimension ", given.dim(), "; narrow the pattern, or set 'min_dims'");
    }
    if (!dims.insert(dim).second) {
      return Refuse("dimension ", dim, " is split twice; list both axes in one split");
    }
    DimSplit split{.dim = static_cast<uint32_t>(dim),
                   .segments = {given.segments().begin(), given.segments().end()},
                   .granule = given.has_granule() ? given.granule() : 1};
    if (split.segments.empty()) split.segments = {tensor.shape[dim]};
    absl::uint128 total = 0;
    for (const uint64_t segment : split.segments) total += segment;
    if (total != tensor.shape[dim]) {
      return Refuse("the segments add up to ", total, ", but dimension ", dim, " has ",
                    Count(tensor.shape[dim], "element"));
    }
    for (const std::string& name : given.axes()) {
      const MeshAxis axis = mesh.Find(name).value_or(MeshAxis{});
      if (axis.size > 1) split.axes.push_back(axis);
    }
    if (split.axes.empty()) continue;
    WL_RETURN_IF_ERROR(CheckGranule(split));
    cut.splits.push_back(std::move(split));
  }
  return cut;
}

// Finds each tensor's rule, and remembers which rules were of no use.
class RuleMatcher {
 public:
  explicit RuleMatcher(const v1::Layout& layout)
      : layout_(layout),
        patterns_(Options(), RE2::ANCHOR_BOTH),
        uses_(layout.rules_size(), Use::kNone) {}

  absl::Status Compile() {
    for (const v1::Rule& rule : layout_.rules()) {
      if (patterns_.Add(rule.match(), nullptr) < 0) return TooLarge();
    }
    return uses_.empty() || patterns_.Compile() ? absl::OkStatus() : TooLarge();
  }

  absl::StatusOr<int> Match(const StoredTensor& tensor) {
    if (uses_.empty()) return kNoRule;
    RE2::Set::ErrorInfo error{};
    if (!patterns_.Match(tensor.name, &matches_, &error) && error.kind != RE2::Set::kNoError) {
      return TooLarge();
    }
    std::erase_if(matches_,
                  [&](int rule) { return tensor.shape.size() < layout_.rules(rule).min_dims(); });
    if (matches_.empty()) return kNoRule;
    for (const int rule : matches_) uses_[rule] = std::max(uses_[rule], Use::kShadowed);
    const int first = std::ranges::min(matches_);
    uses_[first] = Use::kApplied;
    return first;
  }

  std::vector<std::string> Warnings() const {
    std::vector<std::string> warnings;
    for (int rule = 0; rule < layout_.rules_size(); ++rule) {
      if (uses_[rule] == Use::kApplied) continue;
      warnings.push_back(absl::StrCat(NameRule(layout_, rule), " matches no tensor",
                                      uses_[rule] == Use::kShadowed
                                          ? " that an earlier rule has not taken"
                                          : "; a pattern must match the whole name"));
    }
    return warnings;
  }

 private:
  enum class Use : uint8_t { kNone, kShadowed, kApplied };

  static RE2::Options Options() {
    RE2::Options options(RE2::Quiet);
    options.set_dot_nl(true);
    options.set_max_mem(32 * kMiB);
    return options;
  }

  static absl::Status TooLarge() {
    return Refuse("the layout's patterns are too large to match; use fewer or simpler ones");
  }

  const v1::Layout& layout_;
  RE2::Set patterns_;
  std::vector<Use> uses_;
  std::vector<int> matches_;
};

}  // namespace

absl::StatusOr<Sharding> ApplyLayout(const Manifest& manifest, const v1::Layout& layout,
                                     std::string_view mesh_text, uint32_t devices) {
  WL_RETURN_IF_ERROR(CheckLayout(layout));
  WL_ASSIGN_OR_RETURN(const Mesh mesh, MeshFor(layout, mesh_text, devices));
  RuleMatcher matcher(layout);
  WL_RETURN_IF_ERROR(matcher.Compile());

  Sharding sharding{.mesh = mesh.ToString()};
  absl::flat_hash_map<std::tuple<int, DType, Dims>, uint32_t> known_cuts;
  for (uint32_t i = 0; i < manifest.tensors().size(); ++i) {
    const StoredTensor& tensor = manifest.tensors()[i];
    WL_ASSIGN_OR_RETURN(const int index, matcher.Match(tensor));
    const v1::Rule& rule = index == kNoRule ? v1::Rule::default_instance() : layout.rules(index);
    if (rule.skip()) continue;
    const auto [known, is_new] =
        known_cuts.try_emplace({index, tensor.dtype, tensor.shape}, sharding.cuts.size());
    if (is_new) {
      absl::StatusOr<Cut> cut = CutByRule(tensor, rule, mesh);
      if (!cut.ok()) {
        return Annotate(cut.status(),
                        absl::StrCat(NameRule(layout, index), " cannot split ", Quote(tensor.name),
                                     " of shape ", FormatDims(tensor.shape)));
      }
      sharding.cuts.push_back(*std::move(cut));
    }
    sharding.targets.push_back({.tensor = i, .cut = known->second});
  }
  sharding.warnings = matcher.Warnings();
  if (sharding.targets.empty() && !manifest.tensors().empty()) {
    sharding.warnings.emplace_back("the layout skips every tensor");
  }
  return sharding;
}

}  // namespace weightlift
