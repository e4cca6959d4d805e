// Keeps threads near the GPUs that they feed. Linux takes a page from the node of the thread that
// first touches it, so their staging buffers end up there too.
#pragma once

#include <sched.h>

#include <filesystem>
#include <optional>
#include <span>
#include <vector>

#include "loader/device/device.h"

namespace weightlift {

// The cores of a NUMA node that the calling thread may run on, in rising order. `root` is the
// folder that holds sys/.
std::vector<int> UsableCoresOn(int node, const std::filesystem::path& root = "/");

// The usable cores of the one node that all of `devices` are nearest to. Empty if there is no such
// node, or if it has only a few of the usable cores.
std::vector<int> CoresNear(std::span<Device* const> devices);

// A CPU affinity of `cores` for the calling thread and the threads that it starts. Destruction
// restores the calling thread's affinity. With no cores it does nothing.
class ScopedAffinity {
 public:
  explicit ScopedAffinity(std::span<const int> cores);
  ScopedAffinity(const ScopedAffinity&) = delete;
  ScopedAffinity& operator=(const ScopedAffinity&) = delete;
  ~ScopedAffinity();

 private:
  std::optional<cpu_set_t> before_;
};

}  // namespace weightlift
