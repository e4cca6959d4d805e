#pragma once

#include <cstdint>

namespace weightlift {

// Where a file system keeps its files.
enum class Medium : uint8_t { kDisk, kMemory, kNetwork, kFuse };

// The medium of an open file.
Medium MediumOf(int fd);

// Whether the file is seen through overlayfs, as in a container's root.
bool IsOnOverlay(int fd);

}  // namespace weightlift
