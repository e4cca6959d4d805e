#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "base/testing.h"
#include "coordinator/listing.h"
#include "coordinator/load/model_view.h"
#include "coordinator/simulation/cluster.h"

namespace weightlift {

// A test on a SimulatedCluster. It fails if it breaks a worker's rule or leaves a peer transfer.
class ClusterFixture : public testing::Test {
 protected:
  using Ticket = Coordinator::Ticket;

  ClusterFixture(int workers, uint64_t capacity) : cluster_(/*seed=*/1, workers, capacity) {}

  void TearDown() override {
    WL_EXPECT_OK(cluster_.world.verdict());
    for (const SimulatedCluster::Host& host : cluster_.hosts()) {
      if (host.connected && !host.paused) {
        EXPECT_TRUE(host.worker.peer_transfers().empty()) << host.worker.id();
      }
    }
  }

  Ticket Submit(const v1::LoadRequest& request) {
    return cluster_.coordinator().Submit(request, cluster_.now()).value();
  }
  v1::Model View(const Ticket& ticket) { return ViewOf(*ticket, cluster_.coordinator().fleet()); }
  absl::Status Finish(const Ticket& ticket) {
    cluster_.Run(absl::Seconds(20));
    return ResultOf(View(ticket));
  }
  void RunUntil(absl::FunctionRef<bool()> holds) {
    for (int tick = 0; tick < 600 && !holds(); ++tick) cluster_.Tick();
    ASSERT_TRUE(holds());
  }
  v1::Model Get(const std::string& name) {
    v1::ModelRequest request;
    request.set_name(name);
    return View(FindModel(cluster_.coordinator(), request, Prefer::kResident).value());
  }
  SimulatedCluster::Host& Host(int host) { return cluster_.hosts()[host]; }
  ModelWorker::Machine& Machine(int host) { return Host(host).worker.machine; }
  uint64_t UsedMiB(int host) { return Host(host).worker.used_bytes() / kMiB; }
  int Counted(const std::string& event) { return cluster_.world.counts[event]; }
  void RestartCoordinator() {
    cluster_.RestartCoordinator();
    for (int host = 0; std::cmp_less(host, cluster_.hosts().size()); ++host) cluster_.Connect(host);
  }

  SimulatedCluster cluster_;
};

// A cluster of six steady workers on shared storage.
class SharedStorageFixture : public ClusterFixture {
 protected:
  static constexpr uint64_t kMebibytes = 32;
  // Each file has 64 blocks, and one more for what its header pushes out.
  static constexpr int kBlocks = 130;

  SharedStorageFixture() : ClusterFixture(/*workers=*/6, /*capacity=*/2 * kMebibytes * kMiB) {
    cluster_.diligence = 1;
    for (SimulatedCluster::Host& host : cluster_.hosts()) host.worker.machine.shared_storage = true;
  }

  static v1::LoadRequest OnFour(const std::string& name = "m") {
    return ModelRequest(name, kMebibytes, {"w0", "w1", "w2", "w3"});
  }
  // Returns once some blocks have been read, from storage or by source peers.
  Ticket Begin(const v1::LoadRequest& request) {
    cluster_.world.counts.clear();
    Ticket ticket = Submit(request);
    RunUntil([&] {
      return Counted("block read") + Counted("block sent by a source peer") >= kBlocks / 4;
    });
    return ticket;
  }
  void GiveOwnCopy(int host, uint64_t content = 0) {
    Machine(host).files.fill({.identity = 1U + host, .content = content});
  }
  static uint64_t BlocksRead(const Ticket& ticket, int host) {
    return ticket->load.report().hosts(host).storage_bytes() / (256 * kKiB);
  }
};

}  // namespace weightlift
