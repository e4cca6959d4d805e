#include "loader/layout/apply.h"

#include <simdjson.h>

#include <algorithm>
#include <set>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/units.h"
#include "loader/checkpoint/messages.h"
#include "loader/layout/casting.h"
#include "loader/layout/join.h"
#include "loader/layout/rule_matcher.h"
#include "loader/layout/rules.h"
#include "loader/layout/splitting.h"

namespace weightlift {
namespace {

absl::StatusOr<Mesh> MeshFor(const v1::Layout& layout, std::string_view text, uint32_t devices) {
  std::set<std::string> needed;
  for (const v1::Rule& rule : layout.rules()) {
    for (const v1::Split& split : rule.split()) {
      needed.insert(split.axes().begin(), split.axes().end());
    }
    for (const v1::Place& place : rule.place()) needed.insert(place.axis());
  }
  for (const std::string& axis : layout.optional_axes()) needed.erase(axis);
  if (text.empty()) {
    if (needed.size() == 1) return Mesh::OneAxis(*needed.begin(), devices);
    if (needed.empty()) {
      return Mesh::OneAxis(layout.optional_axes().empty() ? "replicate" : layout.optional_axes(0),
                           devices);
    }
    return Refusal("the layout uses the axes ", Printable(absl::StrJoin(needed, ", ")),
                   "; give their sizes with --mesh, as in ",
                   Printable(absl::StrJoin(needed, "=N,")), "=N");
  }
  WL_ASSIGN_OR_RETURN(Mesh mesh, Mesh::Parse(text, devices));
  for (const std::string& axis : needed) {
    if (mesh.Find(axis).has_value()) continue;
    return Refusal("the layout splits over the axis ", Quote(axis), ", which the mesh ",
                   Quote(text), " lacks; add it to --mesh");
  }
  return mesh;
}

// A target, before its shard spec is known.
struct Draft {
  int rule = kNoRule;
  uint32_t tensor = 0;
  // An index into Lowering::sites_.
  uint32_t sites = 0;
  // The new name and the stored tensors that take it, if the rule renames.
  std::string name;
  std::vector<JoinPart> parts;
  // Whether any of its stored tensors must stay in F32.
  bool needs_f32 = false;
};

// One run of ApplyLayout. Each tensor gets its rule, those with the same new name are joined, and
// then each kind of tensor gets a shard spec.
class Lowering {
 public:
  Lowering(const Manifest& manifest, const v1::Layout& layout, Mesh mesh, const CastOptions& cast,
           std::string_view preset)
      : manifest_(manifest),
        layout_(layout),
        mesh_(std::move(mesh)),
        cast_(cast),
        preset_(preset),
        mostly_narrower_(cast.dtype.has_value() && IsMostlyNarrower(manifest)),
        matcher_(layout) {
    if (cast.dtype.has_value()) quantised_parts_.emplace(manifest);
  }

  absl::StatusOr<Sharding> Run() {
    WL_RETURN_IF_ERROR(matcher_.Compile());
    drafts_.reserve(manifest_.tensors().size());
    for (uint32_t i = 0; i < manifest_.tensors().size(); ++i) {
      WL_ASSIGN_OR_RETURN(const int rule, matcher_.Match(manifest_.tensors()[i]));
      if (const absl::Status taken = Take(i, rule); !taken.ok()) {
        return Annotate(taken, Context(rule, "load", manifest_.tensors()[i].name));
      }
    }
    WL_RETURN_IF_ERROR(matcher_.CheckAllUsed());
    sharding_.targets.reserve(drafts_.size());
    for (Draft& draft : drafts_) WL_RETURN_IF_ERROR(AddTarget(draft));
    WL_ASSIGN_OR_RETURN(const std::vector<ShardSpec> shard_specs, SplitKinds(kinds_, mesh_));
    sharding_.shard_specs.resize(known_specs_.size());
    for (const auto& [key, index] : known_specs_) {
      (sharding_.shard_specs[index] = shard_specs[key.first]).sites = sites_[key.second];
    }
    sharding_.mesh = mesh_.ToString();
    AddWarnings();
    return std::move(sharding_);
  }

 private:
  const v1::Rule& RuleAt(int index) const {
    return index == kNoRule ? v1::Rule::default_instance() : layout_.rules(index);
  }

  std::string Context(int rule, std::string_view verb, std::string_view name) const {
    if (!preset_.empty())
      return absl::StrCat("the layout ", preset_, " cannot ", verb, " ", Quote(name));
    return absl::StrCat(rule == kNoRule ? "the layout" : NameRule(layout_, rule), " cannot ", verb,
                        " ", Quote(name));
  }

  absl::Status Take(uint32_t index, int rule_index) {
    const StoredTensor& tensor = manifest_.tensors()[index];
    const v1::Rule& rule = RuleAt(rule_index);
    if (rule.has_warn_over_bytes() && tensor.bytes() > rule.warn_over_bytes()) {
      uncovered_.push_back(tensor.name);
    }
    if (rule.skip()) {
      ++sharding_.skipped;
      return absl::OkStatus();
    }
    Draft draft{.rule = rule_index,
                .tensor = index,
                .needs_f32 = cast_.dtype.has_value() && NeedsF32(tensor, cast_)};
    WL_ASSIGN_OR_RETURN(draft.sites, SitesOf(rule));
    if (rule.rename().empty()) {
      drafts_.push_back(std::move(draft));
      return absl::OkStatus();
    }
    draft.name = matcher_.Expand(rule.rename());
    WL_RETURN_IF_ERROR(CheckLimit("its new name", draft.name.size(), kMaxNameBytes, "bytes"));
    if (draft.name.empty() || !simdjson::validate_utf8(draft.name)) {
      return Refusal("its new name would be ", Quote(draft.name));
    }
    const auto [known, is_new] = renamed_.try_emplace(draft.name, drafts_.size());
    Draft& whole = is_new ? drafts_.emplace_back(draft) : drafts_[known->second];
    if (whole.rule != draft.rule || whole.sites != draft.sites) {
      return Refusal(Quote(manifest_.tensors()[whole.tensor].name), " is also to be named ",
                     Quote(draft.name), ", but has another ",
                     whole.rule != draft.rule ? "rule" : "place");
    }
    whole.needs_f32 = whole.needs_f32 || draft.needs_f32;
    WL_ASSIGN_OR_RETURN(whole.parts.emplace_back(), PartOf(tensor, rule));
    return absl::OkStatus();
  }

  absl::StatusOr<JoinPart> PartOf(const StoredTensor& tensor, const v1::Rule& rule) {
    JoinPart part{.tensor = &tensor};
    if (const std::string text = matcher_.Expand(rule.stack().index());
        rule.has_stack() && !absl::SimpleAtoi(text, &part.index)) {
      return Refusal("its index in the stack, ", Quote(text), ", is not a number");
    }
    if (!rule.has_concat()) return part;
    const std::string text = matcher_.Expand(rule.concat().part());
    const auto& order = rule.concat().order();
    part.part = std::ranges::find(order, text) - order.begin();
    if (std::cmp_less(part.part, order.size())) return part;
    return Refusal("its part, ", Quote(text), ", is not in 'order'");
  }

  absl::StatusOr<uint32_t> SitesOf(const v1::Rule& rule) {
    std::vector<Site> sites;
    for (const v1::Place& place : rule.place()) {
      Site site{.axis = mesh_.Find(place.axis()).value_or(MeshAxis{})};
      const auto items = static_cast<int64_t>(place.has_of() ? place.of() : site.axis.size);
      for (const std::string& at : place.at()) {
        const std::string text = matcher_.Expand(at);
        int64_t item = 0;
        if (!absl::SimpleAtoi(text, &item) || item < -items || item >= items) {
          return Refusal("along ", Quote(place.axis()), " it is at ", Quote(text),
                         ", which is not a number from 0 to ", items - 1);
        }
        site.coordinates.push_back((item < 0 ? item + items : item) /
                                   CeilDiv(items, site.axis.size));
      }
      if (CeilDiv(items, CeilDiv(items, site.axis.size)) < site.axis.size) {
        overdealt_.emplace(place.axis(), items);
      }
      if (site.axis.size > 1) sites.push_back(std::move(site));
    }
    const auto [known, is_new] = known_sites_.try_emplace(sites, sites_.size());
    if (is_new) sites_.push_back(std::move(sites));
    return known->second;
  }

  // The dtype, after any cast, of the target that is added next.
  absl::StatusOr<DType> ResultType(const Draft& draft) {
    const StoredTensor& stored = manifest_.tensors()[draft.tensor];
    const std::string& own = RuleAt(draft.rule).dtype();
    if (own.empty()) {
      if (cast_.dtype.value_or(stored.dtype) == stored.dtype || !IsCastable(stored.dtype) ||
          quantised_parts_->Has(stored.name)) {
        return stored.dtype;
      }
      if (stored.dtype != DType::kF32 || !(mostly_narrower_ || draft.needs_f32))
        return *cast_.dtype;
      sharding_.kept_f32.push_back(sharding_.targets.size());
      return DType::kF32;
    }
    WL_ASSIGN_OR_RETURN(const std::optional<DType> wanted, ParseCastType(own));
    if (!wanted.has_value() || IsCastable(stored.dtype)) return wanted.value_or(stored.dtype);
    return Refusal(Context(draft.rule, "cast", stored.name), ": it is ", DTypeName(stored.dtype),
                   ", and only F32, F16 and BF16 can be cast; narrow the pattern");
  }

  absl::Status AddTarget(Draft& draft) {
    Target target{.tensor = draft.tensor};
    Seams seams;
    if (!draft.parts.empty()) {
      auto joined = JoinTensors(RuleAt(draft.rule), draft.name, std::move(draft.parts));
      if (!joined.ok()) return Annotate(joined.status(), Context(draft.rule, "make", draft.name));
      target.made = std::make_shared<const StoredTensor>(std::move(joined->tensor));
      seams = std::move(joined->seams);
    } else if (const auto other = renamed_.find(target.In(manifest_).name);
               other != renamed_.end()) {
      return Refusal(Context(drafts_[other->second].rule, "make", other->first),
                     ": a stored tensor keeps that name; rename or skip it");
    }
    const StoredTensor& tensor = target.In(manifest_);
    WL_ASSIGN_OR_RETURN(const DType dtype, ResultType(draft));
    const auto [kind, is_new] = known_kinds_.try_emplace(
        {draft.rule, tensor.dtype, dtype, tensor.shape, seams.sizes}, kinds_.size());
    if (is_new) {
      kinds_.push_back({&RuleAt(draft.rule), dtype, tensor.shape, std::move(seams),
                        absl::StrCat(Context(draft.rule, "split", tensor.name), " of shape ",
                                     FormatDims(tensor.shape))});
    }
    target.spec =
        known_specs_.try_emplace({kind->second, draft.sites}, known_specs_.size()).first->second;
    sharding_.targets.push_back(std::move(target));
    return absl::OkStatus();
  }

  void AddWarnings() {
    std::vector<std::string>& warnings = sharding_.warnings;
    if (sharding_.targets.empty() && !manifest_.tensors().empty()) {
      warnings.emplace_back("the layout skips every tensor");
    }
    if (!uncovered_.empty()) {
      warnings.push_back(absl::StrCat(
          "no rule says how to split ", Count(uncovered_.size(), "large tensor"), ": ",
          QuoteSome(uncovered_), "; to add one, start from `weightlift plan --emit-layout`"));
    }
    for (const auto& [axis, items] : overdealt_) {
      const uint64_t each = CeilDiv(items, mesh_.Find(axis).value_or(MeshAxis{}).size);
      warnings.push_back(absl::StrCat(
          "along ", Quote(axis), ", ", items, " layers or experts are dealt ", each,
          " at a time, so the devices from coordinate ", CeilDiv(items, each), " on get none"));
    }
    const auto& optional = layout_.optional_axes();
    const auto is_sharded = [](const ShardSpec& spec) {
      return !spec.splits.empty() || !spec.sites.empty();
    };
    if (!optional.empty() && std::ranges::none_of(sharding_.shard_specs, is_sharded) &&
        std::ranges::none_of(optional, [&](auto& axis) { return mesh_.Find(axis).has_value(); })) {
      warnings.push_back(absl::StrCat("the mesh ", Quote(sharding_.mesh), " has none of the axes ",
                                      Printable(absl::StrJoin(optional, ", ")),
                                      ", so every device gets every tensor"));
    }
  }

  const Manifest& manifest_;
  const v1::Layout& layout_;
  const Mesh mesh_;
  const CastOptions& cast_;
  const std::string_view preset_;
  const bool mostly_narrower_;
  std::optional<QuantisedParts> quantised_parts_;
  RuleMatcher matcher_;

  std::vector<Draft> drafts_;
  absl::flat_hash_map<std::string, size_t> renamed_;  // Into `drafts_`.
  std::vector<std::vector<Site>> sites_;
  absl::flat_hash_map<std::vector<Site>, uint32_t> known_sites_;
  std::vector<TensorKind> kinds_;
  absl::flat_hash_map<std::tuple<int, DType, DType, Dims, std::vector<uint64_t>>, uint32_t>
      known_kinds_;
  absl::flat_hash_map<std::pair<uint32_t, uint32_t>, uint32_t> known_specs_;  // By kind and sites.
  std::vector<std::string> uncovered_;
  std::set<std::pair<std::string_view, uint64_t>> overdealt_;  // Axis and items.
  Sharding sharding_;
};

}  // namespace

absl::StatusOr<Sharding> ApplyLayout(const Manifest& manifest, const v1::Layout& layout,
                                     std::string_view mesh_text, uint32_t devices,
                                     const CastOptions& cast, std::string_view preset) {
  WL_RETURN_IF_ERROR(CheckLayout(layout));
  WL_ASSIGN_OR_RETURN(Mesh mesh, MeshFor(layout, mesh_text, devices));
  return Lowering(manifest, layout, std::move(mesh), cast, preset).Run();
}

}  // namespace weightlift
