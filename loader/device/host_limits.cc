#include "loader/device/host_limits.h"

#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/machine.h"
#include "base/small_file.h"
#include "base/text.h"
#include "base/units.h"

namespace weightlift {
namespace {

using Path = std::filesystem::path;
using Words = std::vector<std::string_view>;

// cgroup v1 writes "no limit" as a number just under 2^63.
constexpr uint64_t kNoLimit = uint64_t{1} << 62U;

// The names of the memory controller's files and fields in one version of cgroups.
struct Dialect {
  bool unified;
  std::string_view limit_file;
  std::string_view usage_file;
  std::array<std::string_view, 2> page_cache_fields;
};
constexpr Dialect kVersion1 = {false,
                               "memory.limit_in_bytes",
                               "memory.usage_in_bytes",
                               {"total_active_file", "total_inactive_file"}};
constexpr Dialect kVersion2 = {
    true, "memory.max", "memory.current", {"active_file", "inactive_file"}};

// Empty if the file cannot be read.
std::string ReadText(const Path& path) { return ReadSmallFile(path).value_or(""); }

std::optional<uint64_t> Number(std::string_view text) {
  uint64_t number = 0;
  return absl::SimpleAtoi(text, &number) ? std::optional(number) : std::nullopt;
}

// The number after `name`, in a table with one name a line.
std::optional<uint64_t> Field(std::string_view table, std::string_view name) {
  for (const std::string_view line : absl::StrSplit(table, '\n')) {
    const Words words = absl::StrSplit(line, ' ', absl::SkipEmpty());
    if (words.size() >= 2 && words[0] == name) return Number(words[1]);
  }
  return std::nullopt;
}

bool NamesMemory(std::string_view list) {
  return absl::c_linear_search(Words(absl::StrSplit(list, ',')), "memory");
}

// This process's cgroup, as its cgroup namespace names it.
std::optional<Path> OwnCgroup(std::string_view table, const Dialect& dialect) {
  for (const std::string_view line : absl::StrSplit(table, '\n')) {
    const Words words = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (words.size() < 3) continue;
    if (dialect.unified ? words[0] == "0" : NamesMemory(words[1])) return words[2];
  }
  return std::nullopt;
}

Path MountPath(std::string_view escaped) {
  return absl::StrReplaceAll(escaped,
                             {{"\\040", " "}, {"\\011", "\t"}, {"\\012", "\n"}, {"\\134", "\\"}});
}

// The folders of this process's cgroup and of those above it that a mount shows, innermost first.
// A container's mount usually starts part of the way down the hierarchy.
std::vector<Path> CgroupFolders(const Path& root, std::string_view cgroups, std::string_view mounts,
                                const Dialect& dialect) {
  const std::optional<Path> own = OwnCgroup(cgroups, dialect);
  if (!own) return {};
  std::vector<Path> longest;
  for (const std::string_view line : absl::StrSplit(mounts, '\n')) {
    // ID PARENT DEVICE TOP MOUNT_POINT OPTIONS... - TYPE SOURCE OPTIONS
    const Words words = absl::StrSplit(line, ' ');
    if (words.size() < 10) continue;
    const std::string_view type = words[words.size() - 3];
    if (dialect.unified ? type != "cgroup2" : type != "cgroup" || !NamesMemory(words.back())) {
      continue;
    }
    const Path top = MountPath(words[3]);
    auto [unmatched, below] = std::mismatch(top.begin(), top.end(), own->begin(), own->end());
    if (unmatched != top.end() || std::find(below, own->end(), "..") != own->end()) continue;

    std::vector<Path> folders = {root / MountPath(words[4]).relative_path()};
    for (; below != own->end(); ++below) folders.push_back(folders.back() / *below);
    if (folders.size() > longest.size()) longest.assign(folders.rbegin(), folders.rend());
  }
  return longest;
}

std::optional<MemoryPool> CgroupPool(const Path& folder, const Dialect& dialect, bool outermost) {
  uint64_t limit = Number(ReadText(folder / dialect.limit_file)).value_or(kNoLimit);
  if (limit >= kNoLimit && (dialect.unified || !outermost)) return std::nullopt;
  const std::string statistics = ReadText(folder / "memory.stat");
  // cgroup v1 also tells the tightest limit of the ancestors that the mount does not show.
  if (outermost) {
    limit = std::min(limit, Field(statistics, "hierarchical_memory_limit").value_or(kNoLimit));
  }
  struct stat status{};
  if (limit >= kNoLimit || stat(folder.c_str(), &status) != 0) return std::nullopt;

  uint64_t used = Number(ReadText(folder / dialect.usage_file)).value_or(0);
  for (const std::string_view field : dialect.page_cache_fields) {
    used -= std::min(used, Field(statistics, field).value_or(0));
  }
  // A cgroup's path differs between namespaces, but its inode number does not.
  return MemoryPool{
      .key = absl::StrCat(MachineId(), "/cgroup/", status.st_ino),
      .description = absl::StrCat("the cgroup's memory limit (", FormatBytes(limit), ")"),
      .free_bytes = limit - std::min(limit, used)};
}

}  // namespace

std::vector<MemoryPool> ReadMemoryPools(const Path& root) {
  std::vector<MemoryPool> pools;
  if (const auto available = Field(ReadText(root / "proc/meminfo"), "MemAvailable:")) {
    pools.push_back({.key = absl::StrCat(MachineId(), "/memory"),
                     .description = "the machine's available memory",
                     .free_bytes = *available * kKiB});
  }
  const std::string cgroups = ReadText(root / "proc/self/cgroup");
  const std::string mounts = ReadText(root / "proc/self/mountinfo");
  for (const Dialect& dialect : {kVersion1, kVersion2}) {
    const std::vector<Path> folders = CgroupFolders(root, cgroups, mounts, dialect);
    for (size_t i = 0; i < folders.size(); ++i) {
      // Kernels before 5.11 let a version 1 cgroup leave its children uncounted.
      if (i > 0 && Number(ReadText(folders[i] / "memory.use_hierarchy")) == 0U) break;
      if (auto pool = CgroupPool(folders[i], dialect, i + 1 == folders.size())) {
        pools.push_back(*std::move(pool));
      }
    }
  }
  return pools;
}

bool HugePagesAreOff(const Path& root) {
  const Path folder = root / "sys/kernel/mm/transparent_hugepage";
  std::string setting = ReadText(folder / "hugepages-2048kB/enabled");
  if (setting.empty() || absl::StrContains(setting, "[inherit]")) {
    setting = ReadText(folder / "enabled");
  }
  return absl::StrContains(setting, "[never]");
}

}  // namespace weightlift
