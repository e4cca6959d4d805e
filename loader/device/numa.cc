#include "loader/device/numa.h"

#include <unistd.h>

#include <algorithm>
#include <string>

#include "absl/strings/str_cat.h"
#include "base/parallel.h"

namespace weightlift {
namespace {

// With fewer cores, threads lose more by crowding on one node than they gain by being near.
constexpr int kFewestCores = 8;

}  // namespace

std::vector<int> UsableCoresOn(int node, const std::filesystem::path& root) {
  std::vector<int> cores;
  cpu_set_t usable;
  if (sched_getaffinity(0, sizeof usable, &usable) != 0) return cores;
  const std::string prefix = root / absl::StrCat("sys/devices/system/node/node", node, "/cpu");
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &usable) && access(absl::StrCat(prefix, core).c_str(), F_OK) == 0) {
      cores.push_back(core);
    }
  }
  return cores;
}

std::vector<int> CoresNear(std::span<Device* const> devices) {
  const std::optional<int> node = devices.front()->info().numa_node;
  for (const Device* device : devices) {
    if (device->info().numa_node != node) return {};
  }
  if (!node.has_value()) return {};
  std::vector<int> cores = UsableCoresOn(*node);
  if (std::ssize(cores) < std::min(kFewestCores, UsableCores())) cores.clear();
  return cores;
}

ScopedAffinity::ScopedAffinity(std::span<const int> cores) {
  cpu_set_t before;
  if (cores.empty() || sched_getaffinity(0, sizeof before, &before) != 0) return;
  cpu_set_t wanted;
  CPU_ZERO(&wanted);
  for (const int core : cores) CPU_SET(core, &wanted);
  if (sched_setaffinity(0, sizeof wanted, &wanted) == 0) before_ = before;
}

ScopedAffinity::~ScopedAffinity() {
  if (before_.has_value()) sched_setaffinity(0, sizeof *before_, &*before_);
}

}  // namespace weightlift
