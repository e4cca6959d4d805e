#include "base/machine.h"

#include <unistd.h>

#include <array>
#include <climits>
#include <cstdlib>
#include <fstream>

namespace weightlift {

const std::string& MachineId() {
  static const auto* const id = [] {
    auto* boot_id = new std::string;
    if (!(std::ifstream("/proc/sys/kernel/random/boot_id") >> *boot_id)) *boot_id = HostName();
    return boot_id;
  }();
  return *id;
}

std::string HostName() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  return gethostname(name.data(), name.size() - 1) == 0 ? name.data() : "unknown";
}

std::string OwnCacheFolder() {
  const std::string caches = EnvironmentVariable("XDG_CACHE_HOME");
  if (caches.starts_with('/')) return caches + "/weightlift";
  const std::string home = EnvironmentVariable("HOME");
  return home.starts_with('/') ? home + "/.cache/weightlift" : "";
}

std::string EnvironmentVariable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): only start-up sets any.
  return value == nullptr ? "" : value;
}

}  // namespace weightlift
