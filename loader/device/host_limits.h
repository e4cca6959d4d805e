// What the kernel says of host memory. `root` is the folder that holds proc/ and sys/.
#pragma once

#include <filesystem>
#include <vector>

#include "loader/device/device.h"

namespace weightlift {

// The pools that bound host memory: the machine, then each cgroup with a limit from this process's
// own outwards. A bound that cannot be read is left out.
std::vector<MemoryPool> ReadMemoryPools(const std::filesystem::path& root);

// Whether the system withholds 2 MiB pages even from memory that asks for them.
bool HugePagesAreOff(const std::filesystem::path& root);

}  // namespace weightlift
