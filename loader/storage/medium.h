#pragma once

#include <cstdint>

namespace weightlift {

// Where a file system keeps its files.
enum class Medium : uint8_t { kDisk, kMemory, kNetwork };

// Of an open file. FUSE counts as a network, which is what it mostly leads to.
Medium MediumOf(int fd);

}  // namespace weightlift
