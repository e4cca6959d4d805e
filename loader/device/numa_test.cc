#include "loader/device/numa.h"

#include "absl/strings/str_cat.h"
#include "base/parallel.h"
#include "base/testing.h"

namespace weightlift {
namespace {

TEST(Numa, ANodesCoresAreThoseThatTheThreadMayUse) {
  const int core = sched_getcpu();
  const ScratchFolder root;
  const std::string nodes = root.path() + "/sys/devices/system/node/";
  for (const std::string& folder :
       {absl::StrCat("node1/cpu", core), absl::StrCat("node1/cpu", core + 1),
        absl::StrCat("node0/cpu", core + 2)}) {
    std::filesystem::create_directories(nodes + folder);
  }
  const int before = UsableCores();
  {
    const ScopedAffinity affinity({&core, 1});
    EXPECT_EQ(UsableCores(), 1);
    EXPECT_THAT(UsableCoresOn(1, root.path()), testing::ElementsAre(core));
    EXPECT_THAT(UsableCoresOn(0, root.path()), testing::IsEmpty());
    EXPECT_THAT(UsableCoresOn(7, root.path()), testing::IsEmpty());
  }
  EXPECT_EQ(UsableCores(), before);
  const ScopedAffinity none({});
  EXPECT_EQ(UsableCores(), before);
}

}  // namespace
}  // namespace weightlift
