#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace weightlift {

// The element types of the safetensors format.
enum class DType : uint8_t {
  kBool,
  kF4,
  kF6E2M3,
  kF6E3M2,
  kU8,
  kI8,
  kF8E5M2,
  kF8E4M3,
  kF8E8M0,
  kF8E4M3Fnuz,
  kF8E5M2Fnuz,
  kI16,
  kU16,
  kF16,
  kBF16,
  kI32,
  kU32,
  kF32,
  kC64,
  kF64,
  kI64,
  kU64,
};

// As headers spell it: "BF16".
std::string_view DTypeName(DType dtype);
std::optional<DType> ParseDType(std::string_view name);

// The bits of one element: 4, 6, 8, 16, 32 or 64.
uint64_t DTypeBits(DType dtype);

}  // namespace weightlift
