#include "loader/checkpoint/names.h"

#include "absl/log/check.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "base/static_pattern.h"
#include "re2/re2.h"

namespace weightlift {
namespace {

// With (?s) and Latin-1, a dot matches any byte.
constexpr StaticPattern kWeights = {R"((?s)(.+)\.(?i:safetensors|safetensor|sft))", RE2::Latin1};
constexpr StaticPattern kIndex = {R"((?s)(.+)\.safetensors\.index(\.[^.]+)?\.json)", RE2::Latin1};
constexpr StaticPattern kCounted = {R"((?s)(.*?)[-_.]?(\d{1,9})[-_]of[-_](\d{1,9})(\..+)?)",
                                    RE2::Latin1};
constexpr StaticPattern kNumbered = {R"((?s)(.*?[^-_.\d])[-_.]?(\d{1,6}))", RE2::Latin1};
constexpr StaticPattern kRanked = {R"((?s)shard-(\d{1,9})-(.+))", RE2::Latin1};
constexpr StaticPattern kDotted = {R"((?s)(.+)\.([^.]*[^.\d][^.]*))", RE2::Latin1};
constexpr StaticPattern kUsualVariant = {
    R"((?s)(?i)(b?fp?|float|bfloat|int)\d+(_\w+)?|(non?[-_])?ema|\d+bit)", RE2::Latin1};
constexpr StaticPattern kPartNumber = {R"((?s)(.*?)(\d+)((?:[-_]of[-_]\d+.*)|\D*|\.[^.]+\.[^.]+))",
                                       RE2::Latin1};

}  // namespace

std::string WeightsName::SetKey() const {
  if (!part) return name;
  return absl::StrCat(stem, "/", variant, "/", parts ? absl::StrCat(*parts) : "", rank ? "/" : "");
}

std::optional<WeightsName> ParseWeightsName(std::string_view name, std::string_view asked_variant) {
  if (name.starts_with('.')) return std::nullopt;
  WeightsName out = {.name = std::string(name)};
  std::string base;
  std::string before;
  std::string after;
  uint32_t part = 0;
  uint32_t number = 0;
  if (RE2::FullMatch(name, *kIndex, &base, &after)) {
    out.is_index = true;
    out.variant = absl::StripPrefix(after, ".");
  } else if (!RE2::FullMatch(name, *kWeights, &base)) {
    return std::nullopt;
  } else if (RE2::FullMatch(base, *kCounted, &before, &part, &number, &after)) {
    out.part = part;
    out.parts = number;
    base = absl::StrCat(absl::StripSuffix(before, ".safetensors"), after);
    if (RE2::FullMatch(base, *kRanked, &number, &after)) {
      out.rank = number;
      base = after;
    }
  }
  if (out.variant.empty() && RE2::FullMatch(base, *kDotted, &before, &after) &&
      (after == asked_variant || StandingOf(before) == Standing::kMain ||
       RE2::FullMatch(after, *kUsualVariant))) {
    base = before;
    out.variant = after;
  }
  if (!out.is_index && !out.part && RE2::FullMatch(base, *kNumbered, &before, &part)) {
    base = before;
    out.part = part;
  }
  out.stem = base;
  return out;
}

Standing StandingOf(std::string_view stem) {
  if (stem == "model" || stem == "diffusion_pytorch_model" || stem == "pytorch_model") {
    return Standing::kMain;
  }
  if (stem == "consolidated") return Standing::kConsolidated;
  if (stem.starts_with("adapter") || stem.starts_with("optimizer") ||
      absl::StrContains(stem, "lora_weights")) {
    return Standing::kAccessory;
  }
  return Standing::kUnknown;
}

bool IsNumberedLikeAShard(const WeightsName& name) {
  if (absl::EndsWithIgnoreCase(name.stem, "part") || absl::EndsWithIgnoreCase(name.stem, "shard")) {
    return true;
  }
  std::string digits;
  RE2::FullMatch(name.name, *kPartNumber, nullptr, &digits, nullptr);
  const bool padded = digits.size() > 1 && digits.starts_with('0');
  const bool conventional = StandingOf(name.stem) <= Standing::kConsolidated;
  return name.part <= 1U ? padded || conventional : padded && conventional;
}

std::string NameOfPart(const WeightsName& name, uint32_t part) {
  std::string before;
  std::string digits;
  std::string after;
  CHECK(RE2::FullMatch(name.name, *kPartNumber, &before, &digits, &after)) << name.name;
  const int width = digits.starts_with('0') ? static_cast<int>(digits.size()) : 0;
  return absl::StrFormat("%s%0*d%s", before, width, part, after);
}

std::optional<std::string_view> DownloadTarget(std::string_view name) {
  for (const std::string_view suffix :
       {".incomplete", ".part", ".partial", ".crdownload", ".download", ".aria2", "_.gstmp"}) {
    if (absl::ConsumeSuffix(&name, suffix)) return name;
  }
  return std::nullopt;
}

std::string JoinPath(std::string_view folder, std::string_view name) {
  return absl::StrCat(folder, folder.ends_with('/') ? "" : "/", name);
}

}  // namespace weightlift
