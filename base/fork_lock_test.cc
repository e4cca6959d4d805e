#include "base/fork_lock.h"

#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <thread>
#include <vector>

#include "base/testing.h"

namespace weightlift {
namespace {

template <typename Check>
bool HoldsInChild(Check check) {
  const pid_t child = fork();
  if (child == 0) _exit(check() ? 0 : 1);
  int status = -1;
  return waitpid(child, &status, 0) == child && status == 0;
}

TEST(ForkLockTest, AChildInheritsNoLockThatWasTakenUnderIt) {
  std::mutex mutex;
  std::atomic<int> turns = 0;
  std::vector<std::jthread> threads(2);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        const ForkLock outer;
        const std::scoped_lock lock(mutex);
        std::this_thread::yield();
        const ForkLock nested;
        ++turns;
      }
    });
  }
  for (int i = 0; i < 20; ++i) {
    for (const int before = turns; turns == before;) std::this_thread::yield();
    ASSERT_TRUE(HoldsInChild([&] {
      const ForkLock own;
      return mutex.try_lock() && !ForkLock::WasOverrun();
    }));
  }
}

TEST(ForkLockTest, AThreadThatHoldsItCanFork) {
  const ForkLock lock;
  EXPECT_TRUE(HoldsInChild([] { return !ForkLock::WasOverrun(); }));
}

}  // namespace
}  // namespace weightlift
