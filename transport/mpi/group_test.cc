// For `mpirun -np 2`, over a network on which a large message moves only while its sender calls.
#include "transport/mpi/group.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "base/descriptor.h"
#include "base/testing.h"
#include "base/units.h"

namespace weightlift {
namespace {

Group::Message AwaitMessage(Group& group) {
  while (true) {
    if (std::optional<Group::Message> message = group.Poll()) return *std::move(message);
  }
}

TEST(GroupTest, ASenderThatStallsInAMessageHoldsUpOnlyItsLaterOnes) {
  WL_ASSERT_OK_AND_ASSIGN(const std::unique_ptr<Group> group, JoinGroup());
  ASSERT_EQ(group->size(), 2);
  const ScratchFolder own;
  for (const char* name : {"/sent", "/polled"}) {
    ASSERT_EQ(mkfifo((own.path() + name).c_str(), 0600), 0);
  }
  const std::string folder = group->AllGather(own.path())[0];
  const auto meet_without_mpi = [&](const char* name) {
    const Descriptor end(open((folder + name).c_str(), group->rank() == 0 ? O_RDONLY : O_WRONLY));
    EXPECT_GE(end.get(), 0);
  };
  const auto large = std::make_shared<const std::string>(8 * kMiB, 'x');
  if (group->rank() == 1) {
    group->Send(0, 1, large);
    group->Send(0, 2, std::make_shared<std::string>("small"));
    meet_without_mpi("/sent");
    meet_without_mpi("/polled");
    return;
  }
  meet_without_mpi("/sent");
  for (int i = 0; i < 1000; ++i) ASSERT_FALSE(group->Poll().has_value());
  meet_without_mpi("/polled");
  EXPECT_TRUE(AwaitMessage(*group).bytes == *large);
  EXPECT_EQ(AwaitMessage(*group).bytes, "small");
}

}  // namespace
}  // namespace weightlift
