#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "base/descriptor.h"

namespace weightlift {

// A cache of the hashes of files' contents, by File::identity. They are kept for the life of the
// process and, for later processes, in a file in the user's cache folder if that can be written.
// Both are tables of a fixed size, so an entry may give way to another. Thread-safe.
class HashCache {
 public:
  HashCache();

  std::optional<uint64_t> Find(std::string_view identity) const;
  void Add(std::string_view identity, uint64_t hash) const;

 private:
  Descriptor file_;
};

}  // namespace weightlift
