// A model of one load on a large cluster. The real coordinator plans and schedules it, and the real
// routers route every chunk, on a simulated clock. Moving bytes is arithmetic on the given rates.
//
// Usage: model CHECKPOINT HOSTS GPUS MESH STORAGE STORAGE_A_HOST NETWORK PCIE CORES SEND RECEIVE
//
// Rates are in GB/s: the network's for a host in each direction, and PCIe's for a GPU in each. The
// last two are the transport's CPU-seconds for a GB. Prints JSON: the seconds that staging takes,
// and for how long the busiest of each resource is in use.
#include <algorithm>
#include <array>
#include <deque>
#include <iostream>
#include <map>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/str_format.h"
#include "base/clock.h"
#include "bench/fleet/simulated_worker.h"
#include "coordinator/coordinator.h"
#include "loader/checkpoint/manifest_wire.h"
#include "loader/plan/chunks.h"
#include "loader/plan/record.h"
#include "loader/plan/relays.h"
#include "worker/exchange/checksum.h"

namespace weightlift {
namespace {

constexpr double kStepSeconds = 0.002;

// What a host has, each of which works through its queue at a fixed rate.
enum Resource : uint8_t { kStorage, kSending, kReceiving, kToGpus, kFromGpus, kCpu, kResources };
constexpr std::array<const char*, kResources> kResourceNames = {
    "a host's storage link", "sending", "receiving", "PCIe to the GPUs",
    "PCIe from the GPUs",    "the CPU"};

// The command's rates, in bytes a second, and costs, in CPU-seconds a byte.
struct Hardware {
  double storage = 0;
  double storage_a_host = 0;
  double network = 0;
  double pcie = 0;
  double cores = 0;
  double send_cost = 0;
  double receive_cost = 0;
};

// A queue of work, in seconds.
struct Queue {
  void Add(double seconds) {
    waiting += seconds;
    total += seconds;
  }
  void Drain() { waiting = std::max(0.0, waiting - kStepSeconds); }

  double waiting = 0;
  double total = 0;
};

// On this machine, for bytes that are not in the CPU's cache.
double ChecksumCost() {
  const std::vector<std::byte> bytes(512 * kMiB, std::byte{1});
  const std::span<const std::byte> all(bytes);
  const absl::Time start = SteadyNow();
  CHECK_NE(ChecksumOf({&all, 1}), 0U);
  return absl::ToDoubleSeconds(SteadyNow() - start) / static_cast<double>(bytes.size());
}

// The hosts of an exchange, as queues. A block is charged to all that it passes when it starts, and
// starts once none of its takers' queues is long: that stands for the credit windows.
class Cluster {
 public:
  Cluster(const internal::Command::Prepare& prepare, const internal::Topology& topology,
          Hardware hardware)
      : hardware_(hardware),
        plan_(PlanOfRecord(
                  std::make_shared<const Manifest>(DecodeManifest(prepare.manifest()).value()),
                  prepare.record())
                  .value()),
        exchange_(plan_),
        wants_(exchange_, kStorageSource, exchange_.AllDevices()),
        hosts_(plan_.hosts().size()) {
    const std::vector machines(topology.machines().begin(), topology.machines().end());
    const auto all = AssignReads(exchange_, [](uint32_t, uint32_t) { return true; }).traffic;
    for (uint32_t host = 0; host < hosts_.size(); ++host) {
      routers_.emplace_back(machines, host);
      hosts_[host].lacking = all[host].wanted_bytes;
    }
    hardware_.send_cost += checksum_cost_;
    hardware_.receive_cost += checksum_cost_;
  }

  void Handle(uint32_t host, const internal::Command& command) {
    const internal::Orders& orders = command.orders();
    if (command.has_peers()) routers_[host].Follow(command.peers());
    if (command.has_orders())
      routers_[host].SetOrigin({orders.sender(), orders.machine(), orders.copies()});
  }

  bool TryToRead(uint32_t reader, const internal::Task& task, uint64_t block) {
    if (store_.waiting > kStepSeconds || hosts_[reader].IsBusy(kStepSeconds)) return false;
    std::vector<BlockCopy> copies = wants_.In(block);
    std::erase_if(copies, [&](const BlockCopy& copy) {
      return task.has_only_for() && !std::ranges::binary_search(copy.want->hosts, task.only_for());
    });
    const std::vector<OutgoingChunk> chunks = SplitIntoChunks(copies);
    for (const auto& [chunk, takers] : chunks) {
      if (std::ranges::any_of(takers,
                              [&](uint32_t host) { return hosts_[host].IsBusy(2 * kStepSeconds); }))
        return false;
    }
    for (const Range& range : RangesToRead(copies, plan_)) {
      const auto bytes = static_cast<double>(range.size());
      store_.Add(bytes / hardware_.storage);
      hosts_[reader].queues[kStorage].Add(bytes / hardware_.storage_a_host);
      // As if the file system's client cost what receiving from a peer does.
      hosts_[reader].queues[kCpu].Add(bytes * hardware_.receive_cost / hardware_.cores);
    }
    for (const auto& [chunk, takers] : chunks) {
      if (task.has_only_for()) {
        if (std::ranges::binary_search(takers, task.only_for()))
          Carry(reader, {task.only_for()}, chunk, takers);
        continue;
      }
      if (std::ranges::binary_search(takers, reader)) Carry(reader, {reader}, chunk, takers);
      for (const Hop& hop : routers_[reader].FromOrigin(takers)) Carry(reader, hop, chunk, takers);
    }
    return true;
  }

  void Step() {
    store_.Drain();
    for (Host& host : hosts_) std::ranges::for_each(host.queues, &Queue::Drain);
  }

  bool IsFull(uint32_t host) const {
    return hosts_[host].lacking == 0 && !hosts_[host].IsBusy(0) && store_.waiting == 0;
  }

  void Print(double seconds) const {
    std::cout << absl::StrFormat(
        R"({"seconds": %f, "bytes": %d, "checksum_seconds_a_gb": %f, "busy": {"storage": %f)",
        seconds, plan_.manifest().bytes(), checksum_cost_ * 1e9, store_.total);
    for (size_t i = 0; i < kResources; ++i) {
      const auto total = [i](const Host& host) { return host.queues[i].total; };
      std::cout << absl::StrFormat(R"(, "%s": %f)", kResourceNames[i],
                                   total(std::ranges::max(hosts_, {}, total)));
    }
    std::cout << "}}\n";
  }

 private:
  struct Host {
    bool IsBusy(double seconds) const {
      return std::ranges::any_of(queues,
                                 [&](const Queue& queue) { return queue.waiting > seconds; });
    }

    std::array<Queue, kResources> queues;
    uint64_t lacking = 0;
  };

  void Carry(uint32_t from, const Hop& hop, const Chunk& chunk,
             const std::vector<uint32_t>& takers) {
    const auto bytes = static_cast<double>(chunk.bytes());
    Host& to = hosts_[hop.host];
    const double pcie = hardware_.pcie * plan_.hosts()[hop.host].devices;
    to.lacking -= std::min(to.lacking, chunk.bytes());
    to.queues[kToGpus].Add(bytes / pcie);
    if (from == hop.host) return;
    hosts_[from].queues[kSending].Add(bytes / hardware_.network);
    hosts_[from].queues[kCpu].Add(bytes * hardware_.send_cost / hardware_.cores);
    to.queues[kReceiving].Add(bytes / hardware_.network);
    to.queues[kCpu].Add(bytes * hardware_.receive_cost / hardware_.cores);
    if (hop.branch.size == 0) return;
    to.queues[kFromGpus].Add(bytes / pcie);
    for (const Hop& next : routers_[hop.host].FromRelay(takers, hop.branch))
      Carry(hop.host, next, chunk, takers);
  }

  const double checksum_cost_ = ChecksumCost();
  Hardware hardware_;
  const Plan plan_;
  const ExchangePlan exchange_;
  const Wants wants_;
  std::vector<Host> hosts_;
  std::deque<RelayRouter> routers_;
  Queue store_;
};

void Model(const v1::LoadRequest& request, int gpus, const Hardware& hardware) {
  absl::Time now = absl::UnixEpoch();
  Coordinator coordinator({}, /*first_id=*/1);
  std::deque<SimulatedWorker> workers;
  std::map<std::string, uint32_t> hosts;
  for (uint32_t host = 0; host < request.hosts(); ++host) {
    const std::string id = SimulatedWorker::IdOf(host);
    hosts[id] = host;
    workers.emplace_back(host, gpus,
                         [&, id](const auto& message) { coordinator.Receive(id, message, now); });
  }
  const Coordinator::Ticket ticket = coordinator.Submit(request, now).value();
  std::shared_ptr<const internal::Command> prepare;
  std::optional<Cluster> cluster;
  absl::Time began;
  for (uint32_t turn = 0; ticket->running(); ++turn, now += absl::Seconds(kStepSeconds)) {
    for (const auto& [id, command] : coordinator.Advance(now)) {
      if (command->has_prepare()) prepare = command;
      if (command->has_stage() && !cluster.has_value()) {
        cluster.emplace(prepare->prepare(), command->stage().topology(), hardware);
        began = now;
      }
      if (cluster.has_value()) cluster->Handle(hosts[id], *command);
      workers[hosts[id]].Handle(*command, now);
    }
    if (!cluster.has_value()) continue;
    cluster->Step();
    // A block at a time for each host, so that they share the store fairly.
    for (bool any = true; std::exchange(any, false);) {
      for (uint32_t i = 0; i < workers.size(); ++i) {
        const auto host = static_cast<uint32_t>((turn * 37 + i) % workers.size());
        any = workers[host].ReadNext(std::bind_front(&Cluster::TryToRead, &*cluster, host)) || any;
      }
    }
    for (uint32_t host = 0; host < workers.size(); ++host)
      workers[host].Tick(now, cluster->IsFull(host));
  }
  CHECK_OK(ticket->load.outcome());
  cluster.value().Print(
      absl::ToDoubleSeconds(now - began));  // NOLINT(bugprone-unchecked-optional-access)
}

}  // namespace
}  // namespace weightlift

int main(int argc, char** argv) {
  CHECK_EQ(argc, 12) << "see the usage in model.cc";
  weightlift::v1::LoadRequest request;
  request.set_name("model");
  request.set_hosts(std::stoi(argv[2]));
  request.mutable_spec()->set_checkpoint(argv[1]);
  request.mutable_spec()->set_preset("tp");
  request.mutable_spec()->set_mesh(argv[4]);
  request.mutable_spec()->set_strategy("exchange");
  const auto number = [&](int i) { return std::stod(argv[i]); };
  weightlift::Model(request, std::stoi(argv[3]),
                    {number(5) * 1e9, number(6) * 1e9, number(7) * 1e9, number(8) * 1e9, number(9),
                     number(10) / 1e9, number(11) / 1e9});
}
