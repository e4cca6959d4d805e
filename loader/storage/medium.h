#pragma once

#include <cstdint>

namespace weightlift {

// Where a file system keeps its files.
enum class Medium : uint8_t { kDisk, kMemory, kNetwork, kFuse };

// Of an open file.
Medium MediumOf(int fd);

}  // namespace weightlift
