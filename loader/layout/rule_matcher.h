#pragma once

#include <re2/re2.h>
#include <re2/set.h>

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/checkpoint/manifest.h"
#include "weightlift/v1/layout.pb.h"

namespace weightlift {

inline constexpr int kNoRule = -1;

// A layout's compiled patterns. It finds each tensor's rule, and remembers which rules went unused.
class RuleMatcher {
 public:
  // `layout` has passed CheckLayout, and outlives this.
  explicit RuleMatcher(const v1::Layout& layout);

  // Must be called before Match.
  absl::Status Compile();

  // The rule's index, or kNoRule.
  absl::StatusOr<int> Match(const StoredTensor& tensor);

  // A field of the rule of the latest match, with that tensor's groups in place of \1 and the like.
  std::string Expand(const std::string& text);

  // After the last match. Refuses an unused rule, unless it is optional or a catch-all.
  absl::Status CheckAllUsed() const;

 private:
  enum class Use : uint8_t { kNone, kShadowed, kApplied };

  const v1::Layout& layout_;
  RE2::Set patterns_;
  std::vector<Use> uses_;
  std::vector<int> matches_;

  // Groups cost many times as much as a match, so they are found only when asked for.
  std::vector<std::unique_ptr<RE2>> with_groups_;  // By rule.
  int rule_ = kNoRule;
  std::string_view name_;
  bool has_groups_ = false;
  std::array<std::string_view, 10> groups_;
};

}  // namespace weightlift
