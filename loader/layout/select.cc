#include "loader/layout/select.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "re2/re2.h"

namespace weightlift {
namespace {

void KeepTargets(absl::FunctionRef<bool(const Target&)> is_selected, Sharding& sharding) {
  std::vector<Target> all = std::exchange(sharding.targets, {});
  std::vector<uint32_t> kept_f32 = std::exchange(sharding.kept_f32, {});
  std::ranges::sort(kept_f32);
  for (uint32_t i = 0; i < all.size(); ++i) {
    if (!is_selected(all[i])) {
      ++sharding.skipped;
      continue;
    }
    if (std::ranges::binary_search(kept_f32, i))
      sharding.kept_f32.push_back(sharding.targets.size());
    sharding.targets.push_back(std::move(all[i]));
  }
}

}  // namespace

absl::Status CheckSelectPattern(const std::string& pattern) {
  const RE2 compiled(pattern, RE2::Quiet);
  if (compiled.ok()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "--select ", Quote(pattern), " is not a regular expression: ", Printable(compiled.error())));
}

absl::Status SelectByPattern(const Manifest& manifest, const std::string& pattern,
                             Sharding& sharding) {
  const std::string example =
      sharding.targets.empty() ? "" : sharding.targets.front().In(manifest).name;
  const RE2 compiled(pattern, RE2::Quiet);
  KeepTargets(
      [&](const Target& target) { return RE2::FullMatch(target.In(manifest).name, compiled); },
      sharding);
  if (!sharding.targets.empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "--select ", Quote(pattern), " matches no tensor; it must match a whole name, such as ",
      Quote(example), ", so put .* around a part of one"));
}

void SelectByIndex(std::span<const uint32_t> tensors, Sharding& sharding) {
  KeepTargets(
      [&](const Target& target) { return std::ranges::binary_search(tensors, target.tensor); },
      sharding);
}

}  // namespace weightlift
