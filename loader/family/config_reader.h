// One object of a model's config, read as a data file says.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "base/json_tree.h"

namespace weightlift {

// A reader of sizes and flags from one object of a config.json. Errors are INVALID_ARGUMENT, and
// their messages are worded to follow "config.json ".
class ConfigReader {
 public:
  // `object` is part of the config, and `data` has the "values" and "defaults". Both outlive this.
  ConfigReader(const JsonTree& object, const JsonTree& data) : object_(object), data_(data) {}

  // Null if it is not given. Dots lead into objects and lists.
  const JsonTree& Given(std::string_view name) const;

  absl::StatusOr<bool> Flag(std::string_view name) const;

  // `formula` is numbers and names with *, / or + between them, worked from left to right. The
  // result is from `least` to 2^31.
  absl::StatusOr<uint64_t> Size(std::string_view formula, uint64_t least = 1) const;

 private:
  absl::StatusOr<uint64_t> Term(std::string_view name, uint64_t least) const;
  std::string Path(std::string_view name) const;

  const JsonTree& object_;
  const JsonTree& data_;
};

}  // namespace weightlift
