#include "loader/layout/casting.h"

#include <algorithm>
#include <array>
#include <functional>
#include <string>
#include <utility>

#include "absl/log/check.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "loader/checkpoint/messages.h"

namespace weightlift {
namespace {

Float FloatOf(DType dtype) {
  CHECK(IsCastable(dtype));
  if (dtype == DType::kF32) return Float::kF32;
  return dtype == DType::kF16 ? Float::kF16 : Float::kBF16;
}

// "a.b.c" is "a.b" and "c".
std::pair<std::string_view, std::string_view> ModuleAndLeaf(std::string_view name) {
  const size_t dot = name.rfind('.');
  if (dot == std::string_view::npos) return {"", name};
  return {name.substr(0, dot), name.substr(dot + 1)};
}

bool HasAnyOf(std::string_view text, std::initializer_list<std::string_view> words) {
  return std::ranges::any_of(words, [&](auto word) { return absl::StrContains(text, word); });
}

bool IsQuantised(const StoredTensor& tensor) {
  const std::string_view type = DTypeName(tensor.dtype);
  if (type.starts_with('F')) return DTypeBits(tensor.dtype) <= 8;
  // Other integers, such as counters and positions, lie beside ordinary weights.
  return (type.starts_with('I') || type.starts_with('U')) &&
         HasAnyOf(ModuleAndLeaf(tensor.name).second, {"weight", "W_q", "_data", "blocks", "_proj"});
}

}  // namespace

absl::StatusOr<std::optional<DType>> ParseCastType(std::string_view text) {
  const std::string name = absl::AsciiStrToLower(text);
  if (name.empty() || name == "keep") return std::nullopt;
  if (name == "f32" || name == "fp32" || name == "float32") return DType::kF32;
  if (name == "f16" || name == "fp16" || name == "float16") return DType::kF16;
  if (name == "bf16" || name == "bfloat16") return DType::kBF16;
  return Refusal("cannot cast to the dtype ", Quote(text), "; use f32, f16 or bf16");
}

bool IsCastable(DType dtype) {
  return dtype == DType::kF32 || dtype == DType::kF16 || dtype == DType::kBF16;
}

Cast CastBetween(DType from, DType to) {
  return from == to ? Cast{} : Cast{.from = FloatOf(from), .to = FloatOf(to)};
}

QuantisedParts::QuantisedParts(const Manifest& manifest) {
  for (const StoredTensor& tensor : manifest.tensors()) {
    // bitsandbytes may keep its packed bits in a tensor of any type, with these under its name.
    if (const auto [module, leaf] = ModuleAndLeaf(tensor.name); leaf == "absmax") {
      quantised_.insert(module);
    }
    if (!IsQuantised(tensor)) continue;
    quantised_.insert(tensor.name);
    quantised_.insert(ModuleAndLeaf(tensor.name).first);
  }
}

bool QuantisedParts::Has(std::string_view name) const {
  // These mean nothing else, and those of the KV cache have no weight beside them.
  static constexpr std::array kAlways = {"weight_scale", "weight_zero", "input_scale",
                                         "input_zero",   "q_scale",     "k_scale",
                                         "v_scale",      "kv_scale",    "prob_scale"};
  if (quantised_.contains(name)) return true;
  const auto [module, leaf] = ModuleAndLeaf(name);
  if (std::ranges::any_of(kAlways, std::bind_front(absl::StartsWith, leaf))) {
    return true;
  }
  return HasAnyOf(leaf, {"scale", "zero", "absmax", "quant_map", "biases", "SCB"}) &&
         quantised_.contains(module);
}

bool IsMostlyNarrower(const Manifest& manifest) {
  uint64_t wide = 0;
  uint64_t narrower = 0;
  for (const StoredTensor& tensor : manifest.tensors()) {
    if (tensor.dtype == DType::kF32) {
      wide += tensor.bytes();
    } else if (IsCastable(tensor.dtype) || IsQuantised(tensor)) {
      narrower += tensor.bytes();
    }
  }
  return narrower > wide;
}

bool NeedsF32(const StoredTensor& tensor, const CastOptions& options) {
  if (tensor.dtype != DType::kF32) return false;
  // A router's bias picks among experts by its last bits, whatever the model is called.
  return HasAnyOf(ModuleAndLeaf(tensor.name).second, {"e_score_correction_bias", "expert_bias"}) ||
         std::ranges::any_of(options.keep_f32, [&](const std::string& part) {
           return absl::StrContains(tensor.name, part);
         });
}

}  // namespace weightlift
