#include "worker/client/attach.h"

#include <sys/mman.h>
#include <sys/wait.h>

#include "absl/strings/str_cat.h"
#include "loader/device/cuda_driver.h"
#include "loader/device/stand_in/testing.h"
#include "worker/client/scripted_worker.h"

namespace weightlift {
namespace {

using absl::StatusCode;
using testing::ElementsAre;
using testing::IsEmpty;
using Response = v1::AttachResponse;

// The client against a ScriptedWorker, on a socket in a scratch folder.
class AttachTest : public testing::Test {
 protected:
  // `requests` is how many the client is to make.
  absl::StatusOr<Attachment> AttachTo(ScriptedWorker& worker, int requests = 1) const {
    const std::jthread serving = worker.Serve(requests);
    return Attach(options);
  }

  static std::string Contents(const Attachment& weights) {
    const DeviceKind kind = weights.uuid().empty() ? DeviceKind::kCpu : DeviceKind::kCuda;
    const auto device = OpenDevice({.kind = kind, .uuid = std::string(weights.uuid())}).value();
    std::string text(weights.Find("w")->bytes, ' ');
    WL_EXPECT_OK(device->Read(reinterpret_cast<Address>(weights.Find("w")->data),
                              std::as_writable_bytes(std::span(text))));
    return text;
  }

  ScratchFolder folder;
  AttachOptions options = {.socket = folder.path() + "/socket", .name = "model"};
};

TEST_F(AttachTest, DescribesHostMemoryWithoutTouchingCuda) {
  StandIn stand_in;
  ScriptedWorker worker(options.socket, "cpu");
  WL_ASSERT_OK_AND_ASSIGN(const Attachment weights, AttachTo(worker));
  EXPECT_EQ(absl::StrCat(weights.name(), " ", weights.version(), " ", weights.device(), " ",
                         weights.global_device(), " ", weights.mesh()),
            "model 9 cpu:0 5 fsdp=8");
  ASSERT_EQ(weights.shards().size(), 2U);
  const AttachedShard& shard = weights.shards()[0];
  EXPECT_EQ(weights.Find("w"), &shard);
  EXPECT_EQ(shard.dtype, "U8");
  EXPECT_THAT(shard.shape, ElementsAre(2, 3));
  EXPECT_THAT(shard.global_shape, ElementsAre(4, 3));
  EXPECT_THAT(shard.global_offsets, ElementsAre(2, 0));
  ASSERT_EQ(shard.boxes.size(), 1U);
  EXPECT_THAT(shard.boxes[0].global_offsets, ElementsAre(2, 0));
  EXPECT_THAT(shard.boxes[0].local_offsets, ElementsAre(0, 0));
  EXPECT_EQ(Contents(weights), "abcdef");
  EXPECT_EQ(weights.Find("empty")->data, nullptr);
  EXPECT_EQ(weights.Find("other"), nullptr);

  options.device = "cuda:0";
  EXPECT_THAT(AttachTo(worker), IsError(StatusCode::kNotFound, "has host memory"));
  EXPECT_THAT(stand_in.Finish().calls, IsEmpty());
}

TEST_F(AttachTest, AnOwnerWritesAndItsLeaseEndsWithItsMapping) {
  ScriptedWorker worker(options.socket, "2xcpu");
  options.mode = AttachMode::kOwn;
  EXPECT_THAT(AttachTo(worker), IsError(StatusCode::kNotFound, "'model': no such device"));
  options.device = "cpu:1";
  std::optional<Attachment> weights = AttachTo(worker, 2).value();
  auto* data = static_cast<char*>(weights->Find("w")->data);
  data[5] = '!';
  char byte = 0;
  EXPECT_EQ(recv(worker.lease.get(), &byte, 1, MSG_DONTWAIT), -1);
  weights.reset();
  EXPECT_NE(msync(data + 3, kPageBytes, MS_ASYNC), 0);
  EXPECT_EQ(recv(worker.lease.get(), &byte, 1, MSG_DONTWAIT), 0);
  EXPECT_EQ(Contents(AttachTo(worker, 2).value()), "abcde!");
}

TEST_F(AttachTest, TheEnvironmentsVersionBelongsToItsName) {
  ScriptedWorker worker(options.socket, "cpu");
  const auto version_with = [&](const char* name, std::optional<uint64_t> version) {
    options = {.name = name, .version = version};
    return AttachTo(worker).value().version();
  };
  // This also sets the variables, and clears them afterwards.
  const StandIn environment({{"WEIGHTLIFT_SOCKET", options.socket},
                             {"WEIGHTLIFT_NAME", "job"},
                             {"WEIGHTLIFT_VERSION", "3"}});
  EXPECT_EQ(version_with("", {}), 3U);
  EXPECT_EQ(worker.request.name(), "job");
  EXPECT_EQ(version_with("job", {}), 3U);
  EXPECT_EQ(version_with("other", {}), 9U);
  EXPECT_TRUE(worker.request.unpinned());
  EXPECT_EQ(version_with("", 0), 9U);
  EXPECT_FALSE(worker.request.unpinned());
  EXPECT_EQ(version_with("", 2), 2U);
  EXPECT_EQ(PinnedVersion({.socket = "of another service"}).value(), std::nullopt);
  const StandIn malformed(StandIn::Variables{{"WEIGHTLIFT_VERSION", "-1"}});
  EXPECT_THAT(Attach(), IsError(StatusCode::kInvalidArgument, "WEIGHTLIFT_VERSION is '-1'"));
}

TEST_F(AttachTest, NamesWhatIsWrongWithTheOptions) {
  const auto invalid = [](const char* text) { return IsError(StatusCode::kInvalidArgument, text); };
  EXPECT_THAT(Attach(), invalid("WEIGHTLIFT_SOCKET is not set"));
  EXPECT_THAT(Attach({.socket = options.socket}), invalid("WEIGHTLIFT_NAME is not set"));
  EXPECT_THAT(Attach(options), IsError(StatusCode::kNotFound, options.socket));
  for (const char* device : {"gpu", "cuda:", "cuda:-1", "cpu:+1", "cuda0", "cpu:4294967296"}) {
    options.device = device;
    EXPECT_THAT(Attach(options), invalid(device));
  }
}

TEST_F(AttachTest, GivesUpOnAWorkerThatHangsUpOrStalls) {
  ScriptedWorker worker(options.socket, "cpu");
  worker.buffers_to_send = 1;
  EXPECT_THAT(AttachTo(worker), IsError(StatusCode::kUnavailable, "closed the connection"));
  options.timeout = absl::Milliseconds(5);
  EXPECT_THAT(Attach(options), IsError(StatusCode::kDeadlineExceeded, "no response from"));
}

TEST_F(AttachTest, AStopEndsTheWaitButNotALease) {
  ScriptedWorker worker(options.socket, "cpu");
  std::stop_source stop;
  options.stop = stop.get_token();
  WL_ASSERT_OK_AND_ASSIGN(const Attachment weights, AttachTo(worker));
  const std::jthread stopper([&] { stop.request_stop(); });
  EXPECT_THAT(Attach(options), IsError(StatusCode::kCancelled, "called off"));
  char byte = 0;
  EXPECT_EQ(recv(worker.lease.get(), &byte, 1, MSG_DONTWAIT), -1);
  EXPECT_EQ(Contents(weights), "abcdef");
}

TEST_F(AttachTest, RefusesAWrongResponse) {
  constexpr uint64_t kHuge = uint64_t{1} << 63U;
  const auto form = [](Response& r) { return r.mutable_forms(0); };
  const auto box = [&](Response& r) { return form(r)->mutable_boxes(0); };
  const std::vector<std::pair<const char*, std::function<void(Response&)>>> cases = {
      {"version 4", [](Response& r) { r.set_version(4); }},
      {"not asked for", [](Response& r) { r.set_local_device(1); }},
      {"not asked for", [](Response& r) { r.add_worker_uuids("GPU-0"); }},
      {"buffer of 0 bytes", [](Response& r) { r.add_buffers(0); }},
      {"buffer of 5 bytes", [](Response& r) { r.add_buffers(5); }},
      {"cannot be mapped", [&](Response& r) { r.mutable_buffers()->Resize(4, uint64_t{kHuge}); }},
      {"not sealed shared memory", [](Response& r) { r.set_buffers(1, 4 * kMiB); }},
      {"'w': its form is missing", [](Response& r) { r.mutable_shards(0)->set_form(2); }},
      {"outside", [](Response& r) { r.mutable_shards(0)->set_offset(4 * kMiB - 5); }},
      {"outside", [](Response& r) { r.mutable_shards(0)->set_offset(~uint64_t{0}); }},
      {"outside", [](Response& r) { r.clear_buffers(); }},
      {"twice", [](Response& r) { r.mutable_shards(1)->set_name("w"); }},
      {"rank", [&](Response& r) { form(r)->add_global_shape(1); }},
      {"overflows", [&](Response& r) { form(r)->set_shape(0, kHuge); }},
      {"disagree", [&](Response& r) { form(r)->set_dtype("BF16"); }},
      {"out of bounds", [&](Response& r) { box(r)->set_global_offsets(0, 3); }},
      {"out of bounds", [&](Response& r) { box(r)->set_local_offsets(1, ~uint64_t{0}); }},
      {"overlap", [&](Response& r) { *form(r)->add_boxes() = *box(r); }},
      {"do not cover", [&](Response& r) { form(r)->clear_boxes(); }},
  };
  ScriptedWorker worker(options.socket, "cpu");
  options.version = 3;
  for (const auto& [complaint, edit] : cases) {
    worker.edit = edit;
    EXPECT_THAT(AttachTo(worker), IsError(StatusCode::kInternal, complaint));
  }
}

TEST_F(AttachTest, FindsEachOfAHundredThousandShards) {
  ScriptedWorker worker(options.socket, "cpu");
  worker.edit = [](Response& response) {
    for (int i = 0; i < 100'000; ++i) {
      Response::Shard& shard = *response.add_shards();
      shard.set_name(absl::StrCat("layer.", i));
      shard.set_offset(6 * i);
    }
  };
  WL_ASSERT_OK_AND_ASSIGN(const Attachment weights, AttachTo(worker));
  auto* first = static_cast<char*>(weights.Find("layer.0")->data);
  for (int i = 0; i < 100'000; ++i) {
    ASSERT_EQ(weights.Find(absl::StrCat("layer.", i))->data, first + 6 * i);
  }
}

TEST_F(AttachTest, ChoosesTheCallersGpu) {
  StandIn stand_in;
  {
    ScriptedWorker worker(options.socket, "cuda:2");
    const auto device_with = [&](const char* device) {
      options.device = device;
      return std::string(AttachTo(worker, 2).value().device());
    };
    const auto refusal_with = [&](const char* device) {
      options.device = device;
      return AttachTo(worker).status();
    };
    const auto not_found = [](const char* text) { return IsError(StatusCode::kNotFound, text); };
    EXPECT_EQ(device_with(""), "cuda:2");
    EXPECT_EQ(device_with("GPU-025A5A5A-5a5a-5a5a-5a5a-5a5a5a5a5a5a"), "cuda:2");
    EXPECT_EQ(device_with("MIG-025a5a5a-5a5a-5a5a-5a5a-5a5a5a5a5a5a"), "cuda:2");
    EXPECT_THAT(refusal_with("cuda:0"), not_found("cuda:0 is GPU-005a"));
    EXPECT_THAT(refusal_with("cuda:4"), not_found("sees 4 GPUs"));
    EXPECT_THAT(refusal_with("GPU-77"), not_found("does not see GPU-77"));
    EXPECT_THAT(refusal_with("cpu"), not_found("has GPUs"));
    EXPECT_THAT(refusal_with("cpu:1"), not_found("has GPUs"));

    const CudaDriver& driver = *LoadCudaDriver().value();
    CUcontext context = nullptr;
    WL_ASSERT_OK(WL_CUDA(driver, cuDevicePrimaryCtxRetain, &context, 1));
    WL_ASSERT_OK(WL_CUDA(driver, cuCtxPushCurrent, context));
    EXPECT_THAT(refusal_with(""), not_found("cuda:1 is GPU-015a"));
    EXPECT_EQ(device_with("cuda:2"), "cuda:2");
    CUcontext current = nullptr;
    WL_ASSERT_OK(WL_CUDA(driver, cuCtxPopCurrent, &current));
    EXPECT_EQ(current, context);
    WL_ASSERT_OK(WL_CUDA(driver, cuDevicePrimaryCtxRelease, 1));
  }
  EXPECT_THAT(stand_in.Finish().problems, IsEmpty());
}

TEST_F(AttachTest, GpuMemoryOutlastsAWorkerThatNumbersItsGpusDifferently) {
  StandIn stand_in(StandIn::Variables{{"CUDA_VISIBLE_DEVICES", "3,0,1"}});
  std::array<int, 2> ends{};
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), 0);
  const Descriptor ready(ends[0]);
  const pid_t child = fork();
  if (const Descriptor tell(ends[1]); child == 0) {
    setenv("CUDA_VISIBLE_DEVICES", "2,1", 1);  // NOLINT(concurrency-mt-unsafe): one thread.
    {
      ScriptedWorker worker(options.socket, "cuda");
      CHECK_OK(SendMessage(tell.get(), ""));
      while (!worker.ServeOne()) continue;
    }
    _exit(0);
  }
  WL_ASSERT_OK(ReceiveMessage(ready.get(), 0));
  {
    options.device = "cuda:2";
    WL_ASSERT_OK_AND_ASSIGN(const Attachment weights, Attach(options));
    int status = -1;
    ASSERT_EQ(waitpid(child, &status, 0), child);
    EXPECT_EQ(status, 0);
    EXPECT_THAT(weights.uuid(), testing::StartsWith("GPU-015a"));
    EXPECT_EQ(Contents(weights), "abcdef");
  }
  EXPECT_THAT(stand_in.Finish().problems, IsEmpty());
}

}  // namespace
}  // namespace weightlift
