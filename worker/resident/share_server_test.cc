#include <fcntl.h>
#include <grp.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "absl/cleanup/cleanup.h"
#include "worker/testing/worker_fixture.h"

namespace weightlift {
namespace {

// A worker with one model, whose server can be reopened with other options.
class ShareServerTest : public WorkerTest {
 protected:
  ShareServerTest() { Load(Record(1)); }

  absl::Status Reopen() {
    server_.reset();
    WL_ASSIGN_OR_RETURN(server_, ShareServer::Start(*worker_, socket_));
    return absl::OkStatus();
  }

  struct stat SocketFile() const {
    struct stat entry{};
    EXPECT_EQ(lstat(socket_.path.c_str(), &entry), 0);
    return entry;
  }

  Program Write(std::string_view bytes) const {
    Program program = Connect();
    EXPECT_EQ(send(program.socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL),
              std::ssize(bytes));
    return program;
  }
};

TEST_F(ShareServerTest, IsPrivateToItsOwnerOrAGroup) {
  const absl::Cleanup restore = [mask = umask(0)] { umask(mask); };
  WL_ASSERT_OK(Reopen());
  EXPECT_EQ(SocketFile().st_mode, S_IFSOCK | 0600);

  umask(077);
  const gid_t number =
      geteuid() == 0 && chown(folder_.path().c_str(), 0, 4321) == 0 ? 4321 : getegid();
  socket_ = {.path = folder_.path() + "/a/b/socket", .group = absl::StrCat(number)};
  WL_ASSERT_OK(Reopen());
  EXPECT_EQ(SocketFile().st_mode, S_IFSOCK | 0660);
  EXPECT_EQ(SocketFile().st_gid, number);
  EXPECT_EQ(std::filesystem::status(folder_.path() + "/a").permissions(),
            std::filesystem::perms{0755});

  if (const group* own = getgrgid(getegid())) {  // NOLINT(concurrency-mt-unsafe)
    socket_.group = own->gr_name;
    WL_ASSERT_OK(Reopen());
    EXPECT_EQ(SocketFile().st_gid, getegid());
  }
  socket_.group = "no such group";
  EXPECT_THAT(Reopen(), IsError(Code::kInvalidArgument, "no such group"));
  EXPECT_FALSE(std::filesystem::exists(socket_.path));
}

TEST_F(ShareServerTest, ReplacesOnlyAStaleSocketAndRemovesOnlyItsOwn) {
  for (const std::string& name : {std::string("short"), std::string(150, 'l')}) {
    socket_.path = folder_.path() + "/" + name;
    WL_ASSERT_OK(BindSocket(socket_.path));
    WL_ASSERT_OK(Reopen());
    EXPECT_THAT(ShareServer::Start(*worker_, socket_), IsError(Code::kAlreadyExists, "listening"));
    WL_EXPECT_OK(Attach(kRead));
    std::filesystem::remove(socket_.path);
    folder_.Write(name, "precious");
    EXPECT_THAT(Reopen(), IsError(Code::kAlreadyExists, "not a socket"));
    EXPECT_EQ(SocketFile().st_size, 8);
  }
}

TEST_F(ShareServerTest, AnswersBadRequestsWithErrors) {
  using std::string_view_literals::operator""sv;
  EXPECT_THAT(Write("\xff\xff\xff\xff").Finish(),
              IsError(Code::kInvalidArgument, "over the limit"));
  EXPECT_THAT(Write("\1\0\0\0\xff"sv).Finish(), IsError(Code::kInvalidArgument, "AttachRequest"));
  EXPECT_THAT(Write("\0\0\0\0"sv).Finish(), IsError(Code::kInvalidArgument, "no model"));
  Program cut = Write("\5\0\0\0a"sv);
  shutdown(cut.socket.get(), SHUT_WR);
  EXPECT_THAT(cut.Finish(), IsError(Code::kInvalidArgument, "cut short"));
  EXPECT_THAT(Attach(static_cast<v1::AttachRequest::Mode>(7)),
              IsError(Code::kInvalidArgument, "mode 7"));
  EXPECT_THAT(Attach(kRead, 2), IsError(Code::kNotFound, "no device 2"));
  v1::AttachRequest request = Request(kRead);
  request.set_name("other");
  EXPECT_THAT(Ask(request).Finish(), IsError(Code::kNotFound, "it holds 'm' version 1"));
  request.set_uuid("GPU-1");
  EXPECT_THAT(Ask(request).Finish(), IsError(Code::kNotFound, "only host memory"));
  WL_EXPECT_OK(Attach(kRead));
}

TEST_F(ShareServerTest, ASlowOrSilentProgramHoldsUpNobody) {
  Program slow = Write("\3");
  const Program silent = Connect();
  WL_EXPECT_OK(Attach(kRead));
  ASSERT_EQ(write(slow.socket.get(), "\0\0\0\x0a\1m", 6), 6);
  WL_EXPECT_OK(slow.Finish());

  socket_.timeout = absl::Milliseconds(1);
  WL_ASSERT_OK(Reopen());
  EXPECT_THAT(Connect().Finish(), IsError(Code::kDeadlineExceeded, "did not arrive"));
}

TEST_F(ShareServerTest, BoundsItsConnectionsAtTheCostOfSilentOnes) {
  socket_.max_connections = 2;
  WL_ASSERT_OK(Reopen());
  Program silent = Connect();
  const Program first = Attach(kRead).value();
  const Program second = Attach(kRead).value();
  EXPECT_THAT(silent.Finish(), IsError(Code::kDeadlineExceeded, "room"));
  EXPECT_THAT(Attach(kRead), IsError(Code::kResourceExhausted, "2 connections"));
}

TEST_F(ShareServerTest, SurvivesRunningOutOfDescriptors) {
  // Connecting to a long path would take a second descriptor.
  const Descriptor file(open(socket_.path.c_str(), O_PATH));
  socket_.path = absl::StrCat("/proc/self/fd/", file.get());
  rlimit limit{};
  ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &limit), 0);
  {
    const absl::Cleanup restore = [limit] { setrlimit(RLIMIT_NOFILE, &limit); };
    limit.rlim_cur = CountOwn("fd") + 20;
    ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
    std::vector<Descriptor> hoard;
    while (hoard.emplace_back(open("/", O_PATH)).valid()) {
    }
    hoard.resize(hoard.size() - 2);  // Leaves one, for the program's end.
    EXPECT_THAT(Attach(kRead), IsError(Code::kResourceExhausted, "too many open files"));
  }
  WL_EXPECT_OK(Attach(kRead));
}

TEST_F(ShareServerTest, Describes100000TensorsAndOutlastsAProgramThatDoesNotRead) {
  // Either count makes a response that is larger than a socket's buffer.
  constexpr int kTensors = kSanitized ? 20000 : 100000;
  std::vector<TestTensor> tensors(kTensors, {.shape = {2}, .bytes = "ab"});
  for (size_t i = 0; i < tensors.size(); ++i) tensors[i].name = absl::StrCat("layer.", i);
  Load(Record(2, std::move(tensors)));
  const Program deaf = Ask(Request(kRead, 1));
  Until([&] { return LoadTaskOf(2).clients() == 1; });
  const Program program = Attach(kRead, 1).value();
  ASSERT_EQ(program.response.shards_size(), kTensors);
  EXPECT_EQ(program.response.shards(kTensors - 1).name(), absl::StrCat("layer.", kTensors - 1));
  EXPECT_EQ(program.Bytes(kTensors - 1), "b");

  socket_.timeout = absl::Milliseconds(300);
  WL_ASSERT_OK(Reopen());
  const Program timed_out = Ask(Request(kOwn, 0));
  Until([&] { return LoadTaskOf(2).dirty() && LoadTaskOf(2).clients() == 0; });
}

TEST_F(ShareServerTest, StaysFlatOverThousandsOfAttaches) {
  const int64_t descriptors = CountOwn("fd");
  const int64_t threads = CountOwn("task");
  for (int i = 0; i < Rounds(2000); ++i) {
    WL_ASSERT_OK(Attach(kRead));
    if (i % 10 == 0) Ask(Request(kRead));
  }
  EXPECT_TRUE(Eventually([&] { return CountOwn("fd") <= descriptors; }));
  const Program holder = Attach(kRead).value();
  EXPECT_TRUE(Eventually([&] { return CountOwn("task") <= threads; }));
  Until([&] { return LoadTaskOf(1).clients() == 1; });
}

}  // namespace
}  // namespace weightlift
