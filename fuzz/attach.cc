// The attach protocol: any request to a real worker, and any response to the real client.

#include "worker/client/attach.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <thread>

#include "absl/log/check.h"
#include "fuzz/targets.h"
#include "worker/testing/worker_fixture.h"

namespace weightlift {
namespace {

// The first byte of an input says who gets the rest, and whether a length is put in front of it.
constexpr char kToClient = 1;
constexpr char kUnframed = 2;

void SendInput(int socket, std::string_view input) {
  // The other end may hang up at any point.
  if ((input[0] & kUnframed) == 0) return SendMessage(socket, input.substr(1)).IgnoreError();
  send(socket, input.data() + 1, input.size() - 1, MSG_NOSIGNAL);
}

// A real worker that holds two versions of the model "m", on two devices.
class FuzzedWorker final : public WorkerTest {
 public:
  FuzzedWorker() {
    for (const uint64_t version : {1, 2}) {
      Load(Record(version, {{"w", DType::kU8, {2, 1}, absl::StrCat(version, version + 2)},
                            {"none", DType::kF32, {0}, ""}}));
    }
  }

  // It always answers, and grants only the bytes that were loaded for that version and device.
  absl::Status Answer(std::string_view input) const {
    Program program = Connect();
    SendInput(program.socket.get(), input);
    shutdown(program.socket.get(), SHUT_WR);
    absl::Status verdict = program.Finish();
    if (!verdict.ok()) {
      CHECK(program.response.has_error() && IsRefusal(verdict)) << verdict;
      // It hangs up once its thread is done, whose memory could otherwise pass for a leak.
      CHECK(absl::IsUnavailable(ReceiveMessage(program.socket.get(), 0).status()));
      return verdict;
    }
    const v1::AttachResponse& response = program.response;
    CHECK_EQ(program.Bytes(0),
             absl::StrCat(response.version() + uint64_t{2} * response.local_device()));
    program.Scribble();  // If it may, the next program must get reloaded weights.
    return verdict;
  }

  std::string ResponseTo(const v1::AttachRequest& request) const {
    Program program = Ask(request);
    CHECK_OK(program.Finish());
    return program.response.SerializeAsString();
  }

 private:
  void TestBody() override {}
};

// Sends the input, and sealed memory for the buffers that it lists, as long as they are small.
void PlayWorker(int listener, std::string_view input) {
  const Descriptor program(accept(listener, nullptr, nullptr));
  CHECK_OK(ReceiveMessage(program.get(), kKiB));
  SendInput(program.get(), input);
  v1::AttachResponse response;
  if (!response.ParseFromString(input.substr(1)) || response.buffers_size() > 16) return;
  for (const uint64_t bytes : response.buffers()) {
    const Descriptor memory(memfd_create("fuzz", MFD_CLOEXEC | MFD_ALLOW_SEALING));
    CHECK_EQ(ftruncate(memory.get(), std::min(bytes, kGiB)), 0);
    CHECK_EQ(fcntl(memory.get(), F_ADD_SEALS, F_SEAL_SHRINK), 0);
    SendDescriptor(program.get(), memory.get()).IgnoreError();
  }
}

// A program that trusts what it is handed stays within the mapped memory.
void CheckAttachedShard(const AttachedShard& shard) {
  CHECK(shard.global_shape.size() == shard.shape.size());
  CHECK_EQ(shard.data == nullptr, shard.bytes == 0);
  if (shard.bytes > 0) {
    const auto* bytes = static_cast<const char*>(shard.data);
    CHECK(bytes[0] == 0 && bytes[shard.bytes - 1] == 0);
  }
  if (const std::optional<DType> dtype = ParseDType(shard.dtype)) {
    const uint64_t elements = ElementCount({shard.shape.begin(), shard.shape.end()});
    CHECK_EQ(CeilDiv(elements * DTypeBits(*dtype), 8), shard.bytes);
  }
  for (const AttachedBox& box : shard.boxes) {
    for (size_t d = 0; d < shard.shape.size(); ++d) {
      CHECK_LE(box.local_offsets[d] + box.shape[d], shard.shape[d]);
      CHECK_LE(box.global_offsets[d] + box.shape[d], shard.global_shape[d]);
    }
  }
}

absl::Status AttachTo(std::string_view input) {
  static const ScratchFolder folder;
  static const std::string path = folder.path() + "/socket";
  static const Descriptor listener = BindSocket(path).value();
  CHECK_EQ(listen(listener.get(), 1), 0);
  const std::jthread worker(PlayWorker, listener.get(), input);
  WL_ASSIGN_OR_RETURN(const Attachment weights,
                      Attach({.socket = path, .name = "m", .version = 0, .device = "cpu"}));
  for (const AttachedShard& shard : weights.shards()) {
    CHECK_EQ(weights.Find(shard.name), &shard);
    CheckAttachedShard(shard);
  }
  return absl::OkStatus();
}

const FuzzedWorker& TheWorker() {
  static const FuzzedWorker worker;
  return worker;
}

absl::Status TakeAttach(std::string_view input) {
  if (input.empty()) return absl::OkStatus();
  return (input[0] & kToClient) != 0 ? AttachTo(input) : TheWorker().Answer(input);
}

std::vector<std::string> AttachSeeds() {
  v1::AttachRequest request;
  request.set_name("m");
  const std::string plain = request.SerializeAsString();
  const std::string response = TheWorker().ResponseTo(request);
  request.set_version(1);
  request.set_mode(kOwn);
  request.set_local_device(1);
  const std::string length = {static_cast<char>(plain.size()), 0, 0, 0};
  return {kToClient + response, '\0' + plain, '\0' + request.SerializeAsString(),
          kUnframed + length + plain};
}

}  // namespace

FuzzTarget AttachTarget() { return {"attach", TakeAttach, AttachSeeds}; }

}  // namespace weightlift
