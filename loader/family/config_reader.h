// One object of a model's config, read as a data file says.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "base/json_tree.h"

namespace weightlift {

// A reader of sizes and flags from one object of a config.json. Errors are INVALID_ARGUMENT, and
// their messages are worded to follow "config.json ".
class ConfigReader {
 public:
  using Sizes = std::map<std::string, uint64_t, std::less<>>;

  // `object` is part of the config, and `data` has the "values" and "defaults". Both outlive this.
  ConfigReader(const JsonTree& object, const JsonTree& data) : object_(object), data_(data) {}

  // A reader for which `sizes`, which outlive it, replace the fields of their names.
  ConfigReader With(const Sizes& sizes) const;

  // Null if it is not given. Dots lead into objects and lists.
  const JsonTree& Given(std::string_view name) const;

  // Whether the field named by the key of `condition` has its value, or one of its list of values.
  bool Holds(const JsonTree& condition) const;

  absl::StatusOr<bool> Flag(std::string_view name) const;

  // `formula` is numbers and names with *, / or + between them, worked from left to right. The
  // result is from `least` to 2^31.
  absl::StatusOr<uint64_t> Size(std::string_view formula, uint64_t least = 1) const;

  // The field as a message names it.
  std::string Path(std::string_view name) const;

 private:
  absl::StatusOr<uint64_t> Term(std::string_view name, uint64_t least) const;

  const JsonTree& object_;
  const JsonTree& data_;
  const Sizes* replaced_ = nullptr;
};

// Whether a setting is `value`, or one of that list. The case of letters does not count.
bool IsOneOf(const JsonTree& setting, const JsonTree& value);

}  // namespace weightlift
