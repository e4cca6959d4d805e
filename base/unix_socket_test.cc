#include "base/unix_socket.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <array>
#include <csignal>
#include <thread>

#include "base/testing.h"
#include "base/units.h"

namespace weightlift {
namespace {

using absl::StatusCode;

class WireTest : public testing::Test {
 protected:
  WireTest() {
    std::array<int, 2> ends{};
    CHECK_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), 0);
    near = Descriptor(ends[0]);
    far = Descriptor(ends[1]);
  }

  Descriptor near;
  Descriptor far;
};

TEST_F(WireTest, LengthIsFourLittleEndianBytes) {
  WL_ASSERT_OK(SendMessage(near.get(), std::string(0x182, 'a')));
  std::string start(5, ' ');
  ASSERT_EQ(read(far.get(), start.data(), start.size()), 5);
  EXPECT_EQ(start, std::string("\x82\x01\0\0a", 5));
}

TEST_F(WireTest, MessagesAndDescriptorsArriveInOrderDespiteSignals) {
  struct sigaction interrupt{};
  interrupt.sa_handler = [](int) {};
  ASSERT_EQ(sigaction(SIGUSR1, &interrupt, nullptr), 0);
  std::string large(4 * kMiB, 'a');
  large.back() = 'z';
  std::jthread sender([&] {
    WL_EXPECT_OK(SendMessage(near.get(), large));
    WL_EXPECT_OK(SendDescriptor(near.get(), near.get()));
    WL_EXPECT_OK(SendMessage(near.get(), ""));
  });
  const std::jthread pest([receiver = pthread_self()](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      pthread_kill(receiver, SIGUSR1);
      std::this_thread::yield();
    }
  });
  EXPECT_TRUE(ReceiveMessage(far.get(), large.size()).value() == large);
  WL_ASSERT_OK_AND_ASSIGN(const Descriptor copy, ReceiveDescriptor(far.get()));
  EXPECT_EQ(fcntl(copy.get(), F_GETFD), FD_CLOEXEC);
  EXPECT_EQ(ReceiveMessage(far.get(), 0).value(), "");
  WL_ASSERT_OK(SendMessage(copy.get(), "same socket"));
  EXPECT_EQ(ReceiveMessage(far.get(), 99).value(), "same socket");
}

TEST_F(WireTest, RefusesAnOversizedMessageAndAMissingDescriptor) {
  WL_ASSERT_OK(SendMessage(near.get(), "abc"));
  EXPECT_THAT(ReceiveMessage(far.get(), 2), IsError(StatusCode::kInvalidArgument, "limit of 2 B"));
  EXPECT_THAT(ReceiveDescriptor(far.get()), IsError(StatusCode::kInvalidArgument, "descriptor"));
}

TEST_F(WireTest, ALengthThatNothingFollowsTakesNoMemory) {
  const auto peak_bytes = [] {
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss * kKiB;
  };
  ASSERT_EQ(write(near.get(), "HTTP", 4), 4);
  near = Descriptor();
  const uint64_t before = peak_bytes();
  EXPECT_THAT(ReceiveMessage(far.get(), 2 * kGiB), IsError(StatusCode::kUnavailable, "closed"));
  EXPECT_LT(peak_bytes() - before, 100 * kMiB);
}

TEST_F(WireTest, SaysWhenThereIsNoRoomForADescriptor) {
  WL_ASSERT_OK(SendDescriptor(near.get(), near.get()));
  rlimit before{};
  getrlimit(RLIMIT_NOFILE, &before);
  const rlimit none = {0, before.rlim_max};
  setrlimit(RLIMIT_NOFILE, &none);
  const absl::Status status = ReceiveDescriptor(far.get()).status();
  setrlimit(RLIMIT_NOFILE, &before);
  EXPECT_THAT(status, IsError(StatusCode::kResourceExhausted, "ulimit -n"));
}

TEST_F(WireTest, AClosedPeerIsAnErrorAndNoSignal) {
  ASSERT_EQ(write(near.get(), "\x09\0\0\0cut", 7), 7);
  near = Descriptor();
  const auto closed = IsError(StatusCode::kUnavailable, "closed");
  EXPECT_THAT(ReceiveMessage(far.get(), 9), closed);
  EXPECT_THAT(ReceiveDescriptor(far.get()), closed);
  EXPECT_THAT(SendMessage(far.get(), "a"), closed);
  EXPECT_THAT(SendDescriptor(far.get(), far.get()), closed);
}

TEST_F(WireTest, ASilentPeerTimesOut) {
  WL_ASSERT_OK(SetSocketTimeout(near.get(), absl::Milliseconds(1)));
  const auto timed_out = IsError(StatusCode::kDeadlineExceeded, "time limit");
  EXPECT_THAT(ReceiveMessage(near.get(), 9), timed_out);
  EXPECT_THAT(ReceiveDescriptor(near.get()), timed_out);
  EXPECT_THAT(SendMessage(near.get(), std::string(16 * kMiB, 'a')), timed_out);
}

TEST(SocketPathTest, MayHaveAnyLength) {
  for (const std::string& name :
       {std::string("s"), std::string(200, 'f') + "/s", std::string(200, 's')}) {
    const ScratchFolder folder;
    const std::filesystem::path path = folder.path() + "/" + name;
    std::filesystem::create_directories(path.parent_path());
    EXPECT_THAT(ConnectSocket(path), IsError(StatusCode::kNotFound, path.string()));
    WL_ASSERT_OK_AND_ASSIGN(const Descriptor listener, BindSocket(path));
    EXPECT_THAT(BindSocket(path), IsError(StatusCode::kAlreadyExists, path.string()));
    EXPECT_EQ(std::distance(std::filesystem::directory_iterator(path.parent_path()), {}), 1);
    EXPECT_EQ(std::filesystem::status(path).permissions(), std::filesystem::perms(0600));

    EXPECT_THAT(ConnectSocket(path), IsError(StatusCode::kUnavailable, path.string()));
    ASSERT_EQ(listen(listener.get(), 0), 0);
    WL_EXPECT_OK(ConnectSocket(path));
    EXPECT_THAT(ConnectSocket(path, absl::Milliseconds(1)),
                IsError(StatusCode::kDeadlineExceeded, path.string()));
  }
  EXPECT_THAT(BindSocket(""), IsError(StatusCode::kInvalidArgument, "no path"));
}

}  // namespace
}  // namespace weightlift
