#include "loader/layout/rule_matcher.h"

#include <algorithm>

#include "absl/log/check.h"
#include "absl/strings/match.h"
#include "base/units.h"
#include "loader/checkpoint/messages.h"
#include "loader/layout/rules.h"

namespace weightlift {
namespace {

RE2::Options PatternOptions() {
  RE2::Options options(RE2::Quiet);
  options.set_dot_nl(true);
  options.set_max_mem(32 * kMiB);
  return options;
}

absl::Status TooLarge() {
  return Refusal("the layout's patterns are too large to match; use fewer or simpler ones");
}

// Whether the rule is a catch-all, which may match nothing without that being an error.
bool CatchesTheRest(const v1::Layout& layout, int index) {
  const v1::Rule& rule = layout.rules(index);
  if (rule.match() != ".*") return rule.has_warn_over_bytes() && rule.match().ends_with(".*");
  // Behind an earlier catch-all, it could never apply to anything.
  return std::none_of(layout.rules().begin(), layout.rules().begin() + index,
                      [&](const v1::Rule& earlier) {
                        return earlier.match() == ".*" && earlier.min_dims() <= rule.min_dims();
                      });
}

}  // namespace

RuleMatcher::RuleMatcher(const v1::Layout& layout)
    : layout_(layout),
      patterns_(PatternOptions(), RE2::ANCHOR_BOTH),
      uses_(layout.rules_size(), Use::kNone),
      with_groups_(layout.rules_size()) {}

absl::Status RuleMatcher::Compile() {
  for (const v1::Rule& rule : layout_.rules()) {
    if (patterns_.Add(rule.match(), nullptr) < 0) return TooLarge();
  }
  return uses_.empty() || patterns_.Compile() ? absl::OkStatus() : TooLarge();
}

absl::StatusOr<int> RuleMatcher::Match(const StoredTensor& tensor) {
  if (uses_.empty()) return kNoRule;
  RE2::Set::ErrorInfo error{};
  if (!patterns_.Match(tensor.name, &matches_, &error) && error.kind != RE2::Set::kNoError) {
    return TooLarge();
  }
  std::erase_if(matches_,
                [&](int rule) { return tensor.shape.size() < layout_.rules(rule).min_dims(); });
  if (matches_.empty()) return kNoRule;
  for (const int rule : matches_) uses_[rule] = std::max(uses_[rule], Use::kShadowed);
  rule_ = std::ranges::min(matches_);
  uses_[rule_] = Use::kApplied;
  name_ = tensor.name;
  has_groups_ = false;
  return rule_;
}

std::string RuleMatcher::Expand(const std::string& text) {
  if (!absl::StrContains(text, '\\')) return text;
  std::unique_ptr<RE2>& pattern = with_groups_[rule_];
  if (pattern == nullptr) {
    pattern = std::make_unique<RE2>(layout_.rules(rule_).match(), PatternOptions());
  }
  const int groups = std::min<int>(1 + pattern->NumberOfCapturingGroups(), groups_.size());
  if (!has_groups_) {
    CHECK(pattern->Match(name_, 0, name_.size(), RE2::ANCHOR_BOTH, groups_.data(), groups));
    has_groups_ = true;
  }
  std::string expanded;
  CHECK(pattern->Rewrite(&expanded, text, groups_.data(), groups));
  return expanded;
}

absl::Status RuleMatcher::CheckAllUsed() const {
  for (int index = 0; index < layout_.rules_size(); ++index) {
    const v1::Rule& rule = layout_.rules(index);
    if (uses_[index] == Use::kApplied || rule.optional() || CatchesTheRest(layout_, index))
      continue;
    return Refusal(
        NameRule(layout_, index), " matches no tensor",
        uses_[index] == Use::kShadowed
            ? " that an earlier rule has not taken; move it up"
            : "; a pattern must match a whole name that `weightlift inspect` lists. Mend it",
        R"(, or give it "optional": true)");
  }
  return absl::OkStatus();
}

}  // namespace weightlift
