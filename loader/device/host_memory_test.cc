#include "loader/device/host_memory.h"

#include <sys/mman.h>
#include <sys/prctl.h>

#include "absl/strings/str_cat.h"
#include "base/testing.h"
#include "base/units.h"
#include "loader/device/host_limits.h"

namespace weightlift {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::IsEmpty;
using testing::StartsWith;

TEST(HostMemoryTest, IsAlignedUntouchedAndWritableToTheEnd) {
  Fallbacks fallbacks;
  for (const uint64_t bytes : {uint64_t{1}, kHugePageBytes, 5 * kMiB + 1}) {
    WL_ASSERT_OK_AND_ASSIGN(const HostMemory memory, HostMemory::Allocate(bytes, fallbacks));
    ASSERT_EQ(memory.span().size(), bytes);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(memory.span().data()) % kHugePageBytes, 0U);
    std::vector<unsigned char> resident(CeilDiv(bytes, kPageBytes));
    ASSERT_EQ(mincore(memory.span().data(), bytes, resident.data()), 0);
    EXPECT_THAT(resident, Each(0));
    memory.span().back() = std::byte{1};
  }
}

TEST(HostMemoryTest, IsUnmappedByItsLastOwner) {
  Fallbacks fallbacks;
  std::optional<HostMemory> first = HostMemory::Allocate(kPageBytes, fallbacks).value();
  void* start = first->span().data();
  std::optional<HostMemory> second = std::exchange(first, std::nullopt);
  EXPECT_EQ(msync(start, kPageBytes, MS_ASYNC), 0);
  second.reset();
  EXPECT_NE(msync(start, kPageBytes, MS_ASYNC), 0);
}

TEST(HostMemoryTest, SaysWhenHugePagesAreRefused) {
  Fallbacks fallbacks;
  ASSERT_EQ(prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0), 0);
  WL_EXPECT_OK(HostMemory::Allocate(kHugePageBytes, fallbacks));
  ASSERT_EQ(prctl(PR_SET_THP_DISABLE, 0, 0, 0, 0), 0);
  EXPECT_THAT(fallbacks.notes(), ElementsAre(StartsWith("huge pages refused (")));
}

class HostLimitsTest : public testing::Test {
 protected:
  void Mount(std::string_view top, std::string_view at, std::string_view type_and_options) {
    absl::StrAppend(&mounts, "40 36 0:36 ", top, " ", at, " rw shared:9 - ", type_and_options,
                    "\n");
    root.Write("proc/self/mountinfo", mounts);
  }

  void Version2(const std::string& folder, std::string_view limit, int usage) const {
    root.Write(folder + "/memory.max", absl::StrCat(limit, "\n"));
    root.Write(folder + "/memory.current", absl::StrCat(usage, "\n"));
    root.Write(folder + "/memory.stat", "file 90\nshmem 60\nactive_file 10\ninactive_file 20\n");
  }

  void Version1(const std::string& folder, std::string_view limit, int usage,
                std::string_view inherited) const {
    root.Write(folder + "/memory.limit_in_bytes", absl::StrCat(limit, "\n"));
    root.Write(folder + "/memory.usage_in_bytes", absl::StrCat(usage, "\n"));
    root.Write(folder + "/memory.stat",
               absl::StrCat("active_file 1\nhierarchical_memory_limit ", inherited,
                            "\ntotal_active_file 10\ntotal_inactive_file 20\n"));
  }

  std::vector<uint64_t> FreeBytes() const {
    std::vector<uint64_t> free_bytes;
    for (const auto& pool : ReadMemoryPools(root.path())) free_bytes.push_back(pool.free_bytes);
    return free_bytes;
  }

  static constexpr std::string_view kUnlimited = "9223372036854771712";
  ScratchFolder root;
  std::string mounts;
};

TEST_F(HostLimitsTest, ReadsAvailableMemory) {
  EXPECT_THAT(FreeBytes(), IsEmpty());
  root.Write("proc/meminfo", "MemTotal:  900 kB\nMemFree:  5 kB\nMemAvailable:     7 kB\n");
  EXPECT_THAT(FreeBytes(), ElementsAre(7 * kKiB));
}

TEST_F(HostLimitsTest, Version2CountsEveryLimitOnTheWayUp) {
  root.Write("proc/self/cgroup", "0::/pods/pod:1/app\n");
  Mount("/", "/sys/my\\040cgroup", "cgroup2 cgroup2 rw");
  Version2("sys/my cgroup/pods/pod:1/app", "1000", 100);
  Version2("sys/my cgroup/pods/pod:1", "max", 200);
  Version2("sys/my cgroup/pods", "500", 600);
  EXPECT_THAT(FreeBytes(), ElementsAre(930, 0));
}

TEST_F(HostLimitsTest, Version1IsFoundAmongOtherControllers) {
  root.Write("proc/self/cgroup", "5:cpu:/other\n4:blkio,memory:/job/step\n0::/\n");
  Mount("/", "/sys/cpu", "cgroup cgroup rw,cpu");
  Mount("/", "/sys/memory", "cgroup cgroup rw,blkio,memory");
  Mount("/", "/sys/unified", "cgroup2 cgroup2 rw");
  Version1("sys/memory/job/step", kUnlimited, 100, "1000");
  Version1("sys/memory/job", "1000", 300, "1000");
  Version1("sys/memory", kUnlimited, 900, kUnlimited);
  EXPECT_THAT(FreeBytes(), ElementsAre(730));
  root.Write("sys/memory/job/memory.use_hierarchy", "0\n");
  EXPECT_THAT(FreeBytes(), IsEmpty());
}

TEST_F(HostLimitsTest, Version1InAContainerSeesALimitAboveItsMount) {
  root.Write("proc/self/cgroup", "4:memory:/docker/abc\n");
  Mount("/docker/ab", "/sys/wrong", "cgroup cgroup rw,memory");
  Mount("/docker/abc", "/sys/memory", "cgroup cgroup rw,memory");
  Version1("sys/wrong", "1", 0, "1");
  Version1("sys/memory", kUnlimited, 100, "400");
  EXPECT_THAT(FreeBytes(), ElementsAre(330));
}

TEST_F(HostLimitsTest, KeysAgreeAcrossNamespaces) {
  Version2("sys/cgroup/pod", "1000", 100);
  Version2("sys/cgroup/pod/app", "500", 100);
  root.Write("proc/self/cgroup", "0::/pod/app\n");
  Mount("/", "/sys/cgroup", "cgroup2 cgroup2 rw");
  const std::vector<MemoryPool> outside = ReadMemoryPools(root.path());

  mounts.clear();
  root.Write("proc/self/cgroup", "0::/\n");
  Mount("/", "/sys/cgroup/pod/app", "cgroup2 cgroup2 rw");
  const std::vector<MemoryPool> inside = ReadMemoryPools(root.path());

  ASSERT_EQ(outside.size(), 2U);
  ASSERT_EQ(inside.size(), 1U);
  EXPECT_EQ(inside[0].key, outside[0].key);
  EXPECT_NE(inside[0].key, outside[1].key);

  // Moved out of its namespace's cgroup, the process is under none that it can see.
  root.Write("proc/self/cgroup", "0::/../elsewhere\n");
  EXPECT_THAT(FreeBytes(), IsEmpty());
}

TEST_F(HostLimitsTest, HugePageSettingOfTheSizeOverridesTheGeneralOne) {
  const std::string folder = "sys/kernel/mm/transparent_hugepage/";
  root.Write(folder + "enabled", "always [madvise] never\n");
  EXPECT_FALSE(HugePagesAreOff(root.path()));
  root.Write(folder + "enabled", "always madvise [never]\n");
  EXPECT_TRUE(HugePagesAreOff(root.path()));
  root.Write(folder + "hugepages-2048kB/enabled", "always [inherit] madvise never\n");
  EXPECT_TRUE(HugePagesAreOff(root.path()));
  root.Write(folder + "hugepages-2048kB/enabled", "always inherit [madvise] never\n");
  EXPECT_FALSE(HugePagesAreOff(root.path()));
}

}  // namespace
}  // namespace weightlift
