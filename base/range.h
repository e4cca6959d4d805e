#pragma once

#include <cstdint>

namespace weightlift {

// A half-open range [begin, end), of bytes unless its user says otherwise.
struct Range {
  uint64_t begin = 0;
  uint64_t end = 0;

  uint64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  bool operator==(const Range&) const = default;
};

}  // namespace weightlift
