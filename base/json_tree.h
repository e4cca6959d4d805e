// Reads small JSON documents, and finds the mistake in a document of any size.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace weightlift {

// A JSON value with all that it contains.
struct JsonTree {
  enum class Kind : uint8_t { kNull, kBool, kNumber, kString, kList, kObject };

  Kind kind = Kind::kNull;
  // The value's name in its object, or its position in its list.
  std::string key;
  // A string's contents, or a number or boolean as JSON writes it.
  std::string text;
  std::vector<JsonTree> items;

  // The item with this key, or a null value. Of repeated keys the last counts, as in Python.
  const JsonTree& operator[](std::string_view name) const;

  bool present() const { return kind != Kind::kNull; }
  bool is_true() const { return kind == Kind::kBool && text == "true"; }

  // The value as a message names it: "4", "'gemm'", "a list".
  std::string Describe() const;
};

// Reads a JSON object in any encoding of DecodeText, as Python writes it: NaN, Infinity and numbers
// too long for 64 bits become strings. An error is INVALID_ARGUMENT, and gives only the cause.
absl::StatusOr<JsonTree> ParseJsonTree(std::string_view bytes);

// `text`, which is UTF-8, as a JSON string with its quotes.
std::string JsonString(std::string_view text);

// "it is not valid JSON at line 3, column 14: CAUSE" for the first mistake in UTF-8 `text`, which
// is never quoted. Also checks the limit on nesting, for a value that lies `depth` levels down.
absl::Status CheckJsonSyntax(std::string_view text, uint64_t depth = 0);

}  // namespace weightlift
