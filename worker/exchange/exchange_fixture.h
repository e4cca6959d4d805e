// Whole exchanges within one process, with the test as their coordinator.
#pragma once

#include <deque>
#include <future>
#include <random>

#include "base/testing.h"
#include "loader/device/device_spec.h"
#include "loader/layout/apply.h"
#include "loader/layout/rules.h"
#include "loader/layout/testing.h"
#include "loader/pipeline/pipeline.h"
#include "loader/plan/read_assignments.h"
#include "transport/testing/fake_transport.h"
#include "worker/exchange/exchange.h"
#include "worker/exchange/resident_source.h"
#include "worker/exchange/storage_source.h"
#include "worker/testing/faulty_storage.h"

namespace weightlift {

// A file of random bytes.
struct RandomCheckpoint {
  explicit RandomCheckpoint(const std::vector<TensorSpec>& tensors, uint64_t header_bytes = 1000)
      : manifest(std::make_shared<const Manifest>(ManifestOf(tensors, header_bytes))) {
    const uint64_t size = manifest->files()[0].size;
    path = folder.Write("file", RandomBytes(size, /*seed=*/size));
  }

  std::shared_ptr<const Manifest> manifest;
  ScratchFolder folder;
  std::string path;
};

// The hosts, devices and sharding of a test job.
struct JobShape {
  // The splits of a rule for all tensors, over a mesh of a=2 and b, the rest.
  std::string splits;
  uint32_t hosts = 4;
  uint32_t devices = 1;
  uint64_t staging_bytes = kMiB;
  DeviceKind kind = DeviceKind::kCpu;
  // If set, gives each device its box in place of the splits.
  std::function<std::optional<TensorBox>(const Dims& shape)> box;
  uint32_t hosts_per_machine = 1;
};

// One host of a test job, with its storage, devices and weights.
struct TestHost {
  TestHost(const Plan& whole, uint32_t index, const std::string& path)
      : plan(HostPlan::Create(whole, index).value()) {
    files.push_back(storage.Open(path).value());
    const int count = static_cast<int>(plan.devices().size());
    const std::vector<DeviceInfo> infos =
        ListDevices({.kind = plan.kind(), .count = count}).value();
    for (int i = 0; i < count; ++i) {
      devices.push_back(owned.emplace_back(OpenDevice(infos[i]).value()).get());
    }
    weights = Allocate();
  }

  std::shared_ptr<Weights> Allocate() {
    return std::make_shared<Weights>(
        Weights::Allocate(plan, devices, Sharing::kPrivate, fallbacks, progress, {}).value());
  }

  // Fills `into` from storage, without an exchange.
  void Read(const Weights& into) {
    CHECK_OK(RunPipeline({storage, files, into, progress, fallbacks, {}}));
  }

  std::string BytesIn(const Weights& from) const {
    std::string all;
    for (uint32_t target = 0; target < plan.plan().sharding().targets.size(); ++target) {
      for (uint32_t device = 0; device < devices.size(); ++device) {
        std::string shard(plan.ShardBytes(target, device), 0);
        if (shard.empty()) continue;
        CHECK_OK(devices[device]->Read(from.ShardAddress(target, device),
                                       std::as_writable_bytes(std::span(shard))));
        all += shard;
      }
    }
    return all;
  }

  HostPlan plan;
  FaultyStorage storage;
  std::vector<std::unique_ptr<File>> files;
  std::vector<std::unique_ptr<Device>> owned;
  std::vector<Device*> devices;
  Fallbacks fallbacks;
  Progress progress;
  std::shared_ptr<Weights> weights;
};

// A plan and all of its hosts.
struct TestJob {
  TestJob(const RandomCheckpoint& checkpoint, const JobShape& shape)
      : plan(PlanOf(checkpoint, shape)), hosts_per_machine(shape.hosts_per_machine) {
    for (uint32_t i = 0; i < shape.hosts; ++i) hosts.emplace_back(plan, i, checkpoint.path);
  }

  static Plan PlanOf(const RandomCheckpoint& checkpoint, const JobShape& shape) {
    const uint32_t devices = shape.hosts * shape.devices;
    const auto layout =
        ParseLayout(absl::StrCat(R"({"rules": [{"match": ".*", "split": [)", shape.splits, "]}]}"));
    const std::string mesh = absl::StrCat("a=2,b=", devices / 2);
    Sharding sharding = ApplyLayout(*checkpoint.manifest, layout.value(), mesh, devices).value();
    for (ShardSpec& spec : sharding.shard_specs) {
      while (shape.box && spec.views.size() < devices) {
        std::vector<View>& views = spec.views.emplace_back();
        const std::optional<TensorBox> box = shape.box(spec.shape);
        if (box.has_value()) views.push_back({.box = *box, .dtype = spec.dtype});
      }
    }
    return Plan::Create(checkpoint.manifest, std::move(sharding),
                        std::vector(shape.hosts, HostShape{shape.kind, shape.devices}),
                        {.staging_bytes = shape.staging_bytes})
        .value();
  }

  Plan plan;
  uint32_t hosts_per_machine;
  std::deque<TestHost> hosts;
};

// A running exchange. Its senders are the job's hosts, and after them the hosts of the resident
// job.
class TestExchange {
 public:
  static constexpr uint32_t kMaxLinks = 8;

  TestExchange(FakeNetwork& network, TestJob& job, TestJob* resident = nullptr,
               const std::vector<bool>& serves = {})
      : job_(job), plan_(job.plan, ResidentOf(resident, serves)) {
    for (uint32_t i = 0; i < job.hosts.size(); ++i)
      topology_.add_machines(i / job.hosts_per_machine);
    for (uint32_t i = 0; i < job.hosts.size(); ++i) {
      TestHost& host = job.hosts[i];
      const auto open = [&host](uint32_t /*file*/) { return host.files[0].get(); };
      Exchange& exchange =
          Open(network, i, NewStorageSource({std::shared_ptr<void>(), &host.storage}, open), host);
      peers.add_addresses(transports_.back()->address());
      fills_.push_back(std::async(std::launch::async, [&exchange, &host, this] {
        return exchange.Fill(*host.weights, stop_.get_token());
      }));
    }
    for (uint32_t i = 0; i < serves.size(); ++i) {
      TestHost& host = resident->hosts[i];
      const auto read = [&host](WeightsUse use) {
        std::vector<Address> regions(host.devices.size());
        for (uint32_t d = 0; d < regions.size(); ++d) regions[d] = host.weights->RegionAddress(d);
        return use(regions);
      };
      Open(network, std::nullopt, NewResidentSource({i, host.weights, read}), host);
    }
    orders_.resize(senders.size());
  }

  ~TestExchange() { stop_.request_stop(); }

  // Only the first `holders` read from storage. Returns the traffic that is planned.
  std::vector<Traffic> Start(uint32_t holders = UINT32_MAX) {
    const ReadAssignments planned =
        AssignReads(plan_, [&](uint32_t host, uint32_t) { return host < holders; });
    const auto& [read_assignments, traffic] = planned;
    std::vector<uint32_t> machines(topology_.machines().begin(), topology_.machines().end());
    while (machines.size() < senders.size()) machines.push_back(machines.back() + 1);
    for (const auto [sender, machine, copies] : PlanOrigins(plan_, planned, machines)) {
      orders_[sender].set_sender(sender);
      orders_[sender].set_machine(machine);
      orders_[sender].set_copies(relays ? copies : kMaxFanOut);
    }
    for (const ReadAssignment& read_assignment : read_assignments) {
      internal::Task task;
      task.mutable_blocks()->set_source_id(read_assignment.source_id);
      if (read_assignment.for_itself) task.set_only_for(read_assignment.sender);
      for (const Range& run : read_assignment.runs) {
        task.mutable_blocks()->add_runs(run.begin);
        task.mutable_blocks()->add_runs(run.end);
      }
      Give(read_assignment.sender +
               (read_assignment.source_id == kStorageSource ? 0 : job_.hosts.size()),
           task);
    }
    SendPeers();
    return traffic;
  }

  void SendPeers() {
    peers.set_version(peers.version() + 1);
    for (const auto& sender : senders) sender->Follow(peers);
  }

  void Give(size_t sender, internal::Task task) {
    task.set_id(++last_task_);
    *orders_[sender].add_tasks() = std::move(task);
    SendOrders(sender);
  }

  // Takes away a sender's one task.
  internal::Task StealFrom(size_t sender) {
    const internal::Task task = orders_[sender].tasks(0);
    orders_[sender].clear_tasks();
    SendOrders(sender);
    return task;
  }

  // Takes away all tasks, with what has been read for them and is still to be sent.
  void WithdrawAll() {
    for (size_t sender = 0; sender < senders.size(); ++sender) {
      orders_[sender].clear_tasks();
      orders_[sender].set_withdrawn_before(last_task_ + 1);
      SendOrders(sender);
    }
  }

  static void Until(const std::function<bool()>& condition) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(50);
    while (!condition()) {
      CHECK(std::chrono::steady_clock::now() < deadline);
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }

  void AwaitTasks() {
    for (size_t i = 0; i < senders.size(); ++i) {
      for (int task = 0; task < orders_[i].tasks_size(); ++task) {
        const uint64_t end = *orders_[i].tasks(task).blocks().runs().rbegin();
        Until([&] { return senders[i]->State().tasks(task).done() == end; });
      }
    }
  }

  // Has `sender` give the host what that lacks. Returns whether it lacked anything.
  bool Repair(uint32_t host, size_t sender) {
    orders_[host].set_survey(orders_[host].survey() + 1);
    SendOrders(host);
    Until([&] { return senders[host]->State().survey() == orders_[host].survey(); });
    const internal::ExchangeState state = senders[host]->State();
    for (const internal::Blocks& blocks : state.lacking()) {
      internal::Task task;
      *task.mutable_blocks() = blocks;
      task.set_only_for(host);
      Give(sender, task);
    }
    return !state.lacking().empty();
  }

  absl::Status Fill(uint32_t host) { return fills_[host].get(); }

  // Compares the host's bytes with those of a load without an exchange.
  void ExpectExact(uint32_t index) {
    TestHost& host = job_.hosts[index];
    WL_ASSERT_OK(Fill(index));
    const std::shared_ptr<Weights> expected = host.Allocate();
    host.Read(*expected);
    EXPECT_TRUE(host.BytesIn(*host.weights) == host.BytesIn(*expected)) << "host " << index;
  }
  void ExpectExact() {
    for (uint32_t i = 0; i < job_.hosts.size(); ++i) ExpectExact(i);
  }

  v1::HostReport CountsOf(size_t sender) const { return senders[sender]->State().counts(); }

 private:
  static std::optional<Resident> ResidentOf(TestJob* job, const std::vector<bool>& serves) {
    if (job == nullptr) return std::nullopt;
    for (TestHost& host : job->hosts) host.Read(*host.weights);
    return Resident{job->plan.sharding(), job->plan.hosts(), serves};
  }

  Exchange& Open(FakeNetwork& network, std::optional<uint32_t> host,
                 std::shared_ptr<BlockSource> source, TestHost& on) {
    Transport& transport = *transports_.emplace_back(network.NewTransport());
    return *senders.emplace_back(
        Exchange::Open({7, plan_, host, topology_, transport, std::move(source), on.progress, [] {},
                        on.devices, kMaxLinks})
            .value());
  }

  void SendOrders(size_t sender) {
    orders_[sender].set_version(orders_[sender].version() + 1);
    senders[sender]->Follow(orders_[sender]);
  }

  TestJob& job_;
  const ExchangePlan plan_;
  internal::Topology topology_;
  std::vector<std::unique_ptr<Transport>> transports_;
  std::vector<internal::Orders> orders_;
  uint64_t last_task_ = 0;
  std::stop_source stop_;

 public:
  // Whether senders make only as many copies as keep them level with the takers.
  bool relays = false;
  internal::Peers peers;
  std::vector<std::unique_ptr<Exchange>> senders;

 private:
  std::vector<std::future<absl::Status>> fills_;  // Last: they use the senders.
};

}  // namespace weightlift
