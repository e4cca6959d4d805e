// A real worker over real files, with the test as its coordinator and as its programs.
#pragma once

#include <pthread.h>
#include <sys/mman.h>

#include <cstring>
#include <filesystem>
#include <functional>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/unix_socket.h"
#include "base/waker.h"
#include "loader/checkpoint/testing.h"
#include "loader/device/device_spec.h"
#include "loader/plan/spec.h"
#include "weightlift/v1/attach.pb.h"
#include "worker/resident/share_server.h"
#include "worker/testing/faulty_storage.h"
#include "worker/worker.h"

namespace weightlift {

using Code = absl::StatusCode;
using internal::Command;
using internal::LoadTaskState;
inline constexpr auto kRead = v1::AttachRequest::READ;
inline constexpr auto kOwn = v1::AttachRequest::OWN;
// Reached only by a test that fails.
inline constexpr absl::Duration kForever = absl::Seconds(30);

// Counts this process's descriptors ("fd") or threads ("task").
inline int64_t CountOwn(const std::string& kind) {
  return std::distance(std::filesystem::directory_iterator("/proc/self/" + kind), {});
}

// Polls for what nothing signals, such as the kernel's removal of a thread that has ended.
inline bool Eventually(const std::function<bool()>& condition) {
  for (const absl::Time deadline = SteadyNow() + kForever; SteadyNow() < deadline; sched_yield()) {
    if (condition()) return true;
  }
  return false;
}

// A scope in which no thread can be started.
class NoNewThreads {
 public:
  NoNewThreads() { SetStack(size_t{1} << 50); }
  ~NoNewThreads() { SetStack(8 * kMiB); }

 private:
  static void SetStack(size_t bytes) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, bytes);
    CHECK_EQ(pthread_setattr_default_np(&attributes), 0);
    pthread_attr_destroy(&attributes);
  }
};

// One attachment. Its buffers are kept as descriptors, and outlast its lease.
struct Program {
  // Reads the answer to a request that has been sent.
  absl::Status Finish() {
    WL_ASSIGN_OR_RETURN(const std::string bytes, ReceiveMessage(socket.get(), kGiB));
    CHECK(response.ParseFromString(bytes));
    WL_RETURN_IF_ERROR(FromError(response.error()));
    for (int i = 0; i < response.buffers_size(); ++i) {
      WL_ASSIGN_OR_RETURN(buffers.emplace_back(), ReceiveDescriptor(socket.get()));
    }
    return absl::OkStatus();
  }

  void HangUp() { socket = Descriptor(); }

  std::string Bytes(int index) const {
    std::string all;
    for (size_t i = 0; i < buffers.size(); ++i) {
      std::string buffer(response.buffers(static_cast<int>(i)), 0);
      CHECK_EQ(pread(buffers[i].get(), buffer.data(), buffer.size(), 0), std::ssize(buffer));
      all += buffer;
    }
    const v1::AttachResponse::Shard& shard = response.shards(index);
    return all.substr(shard.offset(), response.forms(static_cast<int>(shard.form())).bytes());
  }

  // Overwrites the first buffer, if it may.
  bool Scribble() const {
    const size_t size = response.buffers(0);
    void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, buffers[0].get(), 0);
    return memory != MAP_FAILED && munmap(std::memset(memory, 'x', size), size) == 0;
  }

  Descriptor socket;
  v1::AttachResponse response;
  std::vector<Descriptor> buffers;
};

// A Worker with two devices and a ShareServer, and helpers to command it and attach to it.
class WorkerTest : public testing::Test {
 protected:
  // The checkpoint's one tensor, of which each of two devices gets a row.
  static constexpr uint64_t kRowBytes = 40000;
  static std::string Row(uint64_t load, int device) {
    return RandomBytes(2 * kRowBytes, load).substr(device * kRowBytes, kRowBytes);
  }

  WorkerTest() { Restart(); }
  ~WorkerTest() override { storage_.Resume(); }

  void Restart(const DeviceSpec& spec = {.count = 2}) {
    server_.reset();
    worker_.reset();
    devices_.clear();
    options_.host.devices.clear();
    std::vector<DeviceInfo> infos = ListDevices(spec).value();
    infos.resize(spec.count);
    for (const DeviceInfo& info : infos) {
      options_.host.devices.push_back(devices_.emplace_back(OpenDevice(info).value()).get());
    }
    worker_ = std::make_unique<Worker>(options_);
    server_ = ShareServer::Start(*worker_, socket_).value();
  }

  // A record of the model "m", with `load` as its version and order too.
  internal::LoadRecord Record(uint64_t load, std::vector<TestTensor> tensors = {}) {
    if (tensors.empty())
      tensors = {{"w", DType::kU8, {2, kRowBytes}, RandomBytes(2 * kRowBytes, load)}};
    internal::LoadRecord record;
    record.set_id(load);
    record.set_version(load);
    record.set_order(load);
    record.add_workers("w0");
    record.mutable_request()->set_name("m");
    v1::LoadSpec& spec = *record.mutable_request()->mutable_spec();
    spec.set_checkpoint(WriteSafetensors(folder_, absl::StrCat(load, ".safetensors"), tensors));
    spec.set_preset("fsdp");
    return record;
  }

  void Send(Command command) {
    worker_->Handle(std::make_shared<const Command>(std::move(command)),
                    {.source = {.storage = {std::shared_ptr<void>(), &storage_}}});
  }
  template <typename Action>
  void Send(uint64_t load, Action* (Command::*action)()) {
    Command command;
    command.set_load(load);
    (command.*action)();
    Send(std::move(command));
  }

  // Collects only when woken, and its clock stands still, so a change that is not announced is
  // never seen.
  void Until(const std::function<bool()>& condition) {
    for (const absl::Time deadline = SteadyNow() + kForever;; waker_.Wait(deadline - SteadyNow())) {
      CHECK(SteadyNow() < deadline) << state_.DebugString();
      for (internal::WorkerMessage& message : worker_->Collect(absl::UnixEpoch())) {
        if (message.has_state()) state_ = message.state();
        last_[message.body_case()] = std::move(message);
      }
      if (condition()) return;
    }
  }
  void Refresh() {
    worker_->Reconnected();
    Until([] { return true; });
  }

  // Empty if the last state has no task of that load.
  LoadTaskState LoadTaskOf(uint64_t load) const {
    const auto task = std::ranges::find(state_.load_tasks(), load, &LoadTaskState::load);
    return task == state_.load_tasks().end() ? LoadTaskState() : *task;
  }
  void Reach(uint64_t load, LoadTaskState::Phase phase) {
    Until([&] { return LoadTaskOf(load).phase() == phase; });
  }
  absl::Status Failure(uint64_t load) {
    Reach(load, LoadTaskState::FAILED);
    return FromError(LoadTaskOf(load).error());
  }

  static Command ScanOf(const internal::LoadRecord& record) {
    Command scan;
    scan.set_load(record.id());
    *scan.mutable_scan()->mutable_record() = record;
    return scan;
  }

  // Scans, and returns the command that comes next.
  Command Scan(const internal::LoadRecord& record) {
    constexpr auto kScanned = internal::WorkerMessage::kScanned;
    last_.erase(kScanned);
    Send(ScanOf(record));
    Until([&] { return last_.contains(kScanned); });
    Command command;
    command.set_load(record.id());
    Command::Prepare& prepare = *command.mutable_prepare();
    *prepare.mutable_record() = record;
    prepare.set_manifest(last_[kScanned].scanned().manifest());
    for (int i = 0; i < record.workers_size(); ++i) {
      internal::LoadRecord::Host& host = *prepare.mutable_record()->add_hosts();
      host.set_devices(devices_.size());
      host.set_cuda(devices_[0]->info().kind == DeviceKind::kCuda);
    }
    return command;
  }

  void Stage(const internal::LoadRecord& record) {
    Send(Scan(record));
    Send(record.id(), &Command::mutable_stage);
    Reach(record.id(), LoadTaskState::STAGED);
  }
  void Load(const internal::LoadRecord& record) {
    Stage(record);
    Send(record.id(), &Command::mutable_commit);
    Reach(record.id(), LoadTaskState::COMMITTED);
  }
  void Drop(uint64_t load, LoadTaskState::Phase until = LoadTaskState::PHASE_UNSPECIFIED) {
    Send(load, &Command::mutable_drop);
    Reach(load, until);
  }

  Program Connect() const { return {.socket = ConnectSocket(socket_.path, kForever).value()}; }
  Program Ask(const v1::AttachRequest& request) const {
    Program program = Connect();
    // A server that refuses the connection may have answered and closed it by now.
    SendMessage(program.socket.get(), request.SerializeAsString()).IgnoreError();
    return program;
  }
  static v1::AttachRequest Request(v1::AttachRequest::Mode mode, uint32_t device = 0,
                                   uint64_t version = 0) {
    v1::AttachRequest request;
    request.set_name("m");
    request.set_mode(mode);
    request.set_local_device(device);
    request.set_version(version);
    return request;
  }
  absl::StatusOr<Program> Attach(v1::AttachRequest::Mode mode, uint32_t device = 0,
                                 uint64_t version = 0) const {
    Program program = Ask(Request(mode, device, version));
    WL_RETURN_IF_ERROR(program.Finish());
    return program;
  }

  ScratchFolder folder_;
  FaultyStorage storage_;
  Waker waker_;
  SocketOptions socket_{.path = folder_.path() + "/run/socket"};
  Worker::Options options_{.host = {.worker_id = "w0", .sharing = Sharing::kShareable},
                           .wake = [this] { waker_.Wake(); },
                           .timeouts = {.commit = kForever, .lease = absl::ZeroDuration()}};
  std::vector<std::unique_ptr<Device>> devices_;
  std::unique_ptr<Worker> worker_;
  std::unique_ptr<ShareServer> server_;
  internal::WorkerState state_;
  std::map<internal::WorkerMessage::BodyCase, internal::WorkerMessage> last_;
};

}  // namespace weightlift
