// A small JSON document, in a form that can be merged and outlives its parser.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace weightlift {

struct JsonTree {
  enum class Kind : uint8_t { kNull, kBool, kNumber, kString, kList, kObject };

  Kind kind = Kind::kNull;
  // In the parent. That of a list's item is its position.
  std::string key;
  // A string's contents, or a number or boolean as JSON writes it.
  std::string text;
  std::vector<JsonTree> items;

  // Null if there is none. Of repeated keys the last counts, as in Python.
  const JsonTree& operator[](std::string_view name) const;

  bool present() const { return kind != Kind::kNull; }
  bool is_true() const { return kind == Kind::kBool && text == "true"; }

  // For messages: "4", "'gemm'", "a list".
  std::string Describe() const;
};

// Takes what Python writes: NaN, Infinity and numbers too long for 64 bits become strings.
// INVALID_ARGUMENT, with only the cause, unless it is an object.
absl::StatusOr<JsonTree> ParseJsonTree(std::string_view text);

}  // namespace weightlift
