#include "coordinator/simulation/chaos.h"

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "coordinator/listing.h"
#include "coordinator/load/model_view.h"
#include "coordinator/simulation/cluster.h"
#include "coordinator/simulation/fault_injector.h"

namespace weightlift {
namespace {

using internal::LoadTaskState;

constexpr int kWorkers = 4;
constexpr uint64_t kCapacityMiB = 16;

// One run of RunChaos: a cluster, random requests and faults, and the checks of the rules.
class Chaos {
 public:
  Chaos(uint64_t seed, const std::function<void(internal::Command&)>& sabotage)
      : cluster_(seed, kWorkers, kCapacityMiB * kMiB), fault_injector_(cluster_) {
    cluster_.on_command = [this, sabotage](const ModelWorker& worker, internal::Command& command) {
      if (sabotage != nullptr) sabotage(command);
      if (!command.for_peer_transfer()) Inspect(worker, command);
      return true;
    };
  }

  absl::Status Run() {
    for (int tick = 0; tick < 300 && broken_.ok(); ++tick) {
      if (cluster_.Chance(0.07)) Request();
      fault_injector_.Disturb(std::exchange(committing_, false));
      Step();
    }
    fault_injector_.Heal();
    Settle();
    CheckHealed();
    CheckNothingLeaked();
    return broken_;
  }

  const std::map<std::string, int>& counts() const { return cluster_.world.counts; }

 private:
  // What really happened to a load, whatever the coordinator believes.
  struct Truth {
    internal::LoadRecord record;
    // Each host's workers that have had all of its shards, with their incarnations.
    std::map<uint32_t, std::set<std::pair<std::string, uint64_t>>> staged;
    std::set<std::string> committed;
    bool was_ready = false;
  };

  void Require(bool holds, std::string_view rule) {
    if (!holds) broken_.Update(absl::InternalError(absl::StrCat(rule, " at ", cluster_.now())));
  }

  void Request() {
    const std::string name = cluster_.Chance(0.6) ? "a" : "b";
    Coordinator& coordinator = cluster_.coordinator();
    if (cluster_.Chance(0.1)) {
      if (coordinator.Cancel(name, absl::CancelledError(""), cluster_.now()).ok())
        Note("cancelled");
    } else if (cluster_.Chance(0.1)) {
      if (coordinator.Unload(name, cluster_.now()).ok()) Note("unloaded");
      let_go_[name] = cluster_.now();
    } else {
      // Or else the last one again, as from a client that has lost its connection.
      if (last_.name().empty() || cluster_.Chance(0.7)) last_ = NewRequest(name);
      if (!coordinator.Submit(last_, cluster_.now()).ok()) Note("conflict");
    }
  }

  v1::LoadRequest NewRequest(const std::string& name) {
    std::vector<std::string> workers;
    for (uint64_t i = cluster_.Below(kWorkers), n = 1 + cluster_.Below(kWorkers); n > 0; --n) {
      workers.push_back(absl::StrCat("w", i++ % kWorkers));
    }
    v1::LoadRequest request = ModelRequest(name, 2 + 2 * cluster_.Below(5), workers);
    if (cluster_.Chance(0.4)) {
      request.set_hosts(request.workers_size());
      request.clear_workers();
    }
    if (cluster_.Chance(0.3)) request.mutable_spec()->set_preset("fsdp");
    if (cluster_.Chance(0.4)) {
      request.mutable_spec()->set_strategy(cluster_.Chance(0.5) ? "local" : "exchange");
    }
    request.set_replace(cluster_.Chance(0.25));
    request.set_request_id(absl::StrCat(cluster_.Below(UINT64_MAX)));
    request.set_wait_seconds(5);
    return request;
  }

  void Inspect(const ModelWorker& worker, const internal::Command& command) {
    const auto load_task = worker.load_tasks().find(command.load());
    if (load_task == worker.load_tasks().end()) return;
    Truth& truth = truths_[command.load()];
    truth.record = load_task->second.record;
    const LoadTaskState::Phase phase = load_task->second.phase;
    if (command.has_commit() && phase == LoadTaskState::STAGED) {
      Require(std::cmp_equal(truth.staged.size(), truth.record.workers_size()),
              "a host committed before all had staged");
      committing_ = truth.committed.empty();
      truth.committed.insert(worker.id());
      const LoadEntry* entry = cluster_.coordinator().registry().Find(command.load());
      if (entry != nullptr && entry->recovered) Note("commit finished after a restart");
    }
    if (command.has_drop() && phase == LoadTaskState::COMMITTED && truth.was_ready) {
      Require(MayBeDropped(truth), "a ready model was lost");
    }
  }

  bool MayBeDropped(const Truth& truth) {
    const std::string& name = truth.record.request().name();
    if (let_go_.contains(name) && let_go_[name] >= absl::FromUnixMicros(0) + Order(truth)) {
      return true;
    }
    return std::ranges::any_of(truths_, [&](const auto& entry) {
      const auto& [record, staged, committed, was_ready] = entry.second;
      if (record.request().name() != name || &entry.second == &truth) return false;
      return record.request().replace() ||
             (record.order() > truth.record.order() &&
              std::cmp_equal(committed.size(), record.workers_size()));
    });
  }

  static absl::Duration Order(const Truth& truth) {
    return absl::Microseconds(truth.record.order());
  }

  void Step() {
    cluster_.Tick();
    Require(cluster_.world.verdict().ok(), cluster_.world.verdict().message());
    for (const SimulatedCluster::Host& host : cluster_.hosts()) {
      Require(host.worker.used_bytes() <= host.worker.machine.capacity, "a host was overcommitted");
      for (const auto& [id, load_task] : host.worker.load_tasks()) {
        if (load_task.phase != LoadTaskState::STAGED) continue;
        truths_[id].staged[load_task.host].emplace(host.worker.id(), host.worker.incarnation());
      }
    }
    const Coordinator& coordinator = cluster_.coordinator();
    for (const auto& [id, entry] : coordinator.registry().all()) {
      if (absl::IsResourceExhausted(entry->load.outcome()) && refused_.insert(id).second) {
        Note("did not fit");
      }
      const Load::Phase phase = entry->load.phase();
      if (!entry->recovered && entry->live() && phase >= Load::Phase::kCommitting &&
          committed_.insert(id).second) {
        CheckCommit(entry->load);
      }
      if (StateOf(entry->load, coordinator.fleet()) != v1::Model::READY) continue;
      if (!std::exchange(truths_[id].was_ready, true)) Note("ready");
      for (uint32_t host = 0; host < entry->load.ranks().size(); ++host) {
        Require(Holds(entry->load.record(), host), "a model is ready with a part missing");
      }
    }
  }

  void CheckCommit(const Load& load) {
    for (uint32_t host = 0; host < load.ranks().size(); ++host) {
      const Rank& rank = load.ranks()[host];
      Require(truths_[load.record().id()].staged[host].contains({rank.worker, rank.incarnation}),
              "a commit began before every host had all its blocks");
      if (rank.predecessors > 0) Note("committed with a replacement");
    }
    if (load.report().strategy() == "exchange") Note("committed an exchange");
    if (load.report().reassigned_blocks() > 0) Note("committed with blocks reassigned");
  }

  bool Holds(const internal::LoadRecord& record, uint32_t host) {
    const std::string& worker = record.workers(static_cast<int>(host));
    const auto& load_tasks = cluster_.hosts()[std::stoi(worker.substr(1))].worker.load_tasks();
    const auto load_task = load_tasks.find(record.id());
    return load_task != load_tasks.end() && load_task->second.phase == LoadTaskState::COMMITTED &&
           load_task->second.host == host;
  }

  // Runs until the coordinator has been at rest for a while.
  void Settle() {
    for (int tick = 0, calm = 0; calm < 20 && broken_.ok(); ++tick) {
      Step();
      const bool at_rest =
          std::ranges::all_of(cluster_.coordinator().registry().all(), [](const auto& entry) {
            const Load::Phase phase = entry.second->load.phase();
            return phase == Load::Phase::kResident || phase == Load::Phase::kEnded;
          });
      calm = at_rest ? calm + 1 : 0;
      Require(tick < 600, "a load never ended");
    }
  }

  void CheckHealed() {
    Require(cluster_.coordinator().Reserved().empty(), "a reservation leaked");
    for (const SimulatedCluster::Host& host : cluster_.hosts()) {
      Require(host.worker.peer_transfers().empty(), "a peer transfer was left");
      for (const auto& [id, load_task] : host.worker.load_tasks()) {
        const LoadEntry* entry = cluster_.coordinator().registry().Find(id);
        Require(entry != nullptr && load_task.phase == (entry->live() ? LoadTaskState::COMMITTED
                                                                      : LoadTaskState::RETIRED),
                "a host kept a part that is neither resident nor attached");
      }
    }
  }

  void CheckNothingLeaked() {
    const v1::ListResponse list = ListAll(cluster_.coordinator());
    for (const v1::Model& model : list.models()) {
      let_go_[model.name()] = cluster_.now();
      Require(cluster_.coordinator().Unload(model.name(), cluster_.now()).ok(), "unload failed");
    }
    for (SimulatedCluster::Host& host : cluster_.hosts()) host.worker.DetachAll();
    Settle();
    for (const SimulatedCluster::Host& host : cluster_.hosts()) {
      Require(host.worker.load_tasks().empty(), "memory leaked");
    }
    for (SimulatedCluster::Host& host : cluster_.hosts()) host.worker.machine.files = {};
    const auto last = cluster_.coordinator().Submit(
        ModelRequest("a", kCapacityMiB, {"w0", "w1", "w2", "w3"}), cluster_.now());
    Settle();
    Require(last.ok() && IsWhole((*last)->load, cluster_.coordinator().fleet()),
            "a load of all the memory failed");
  }

  void Note(const char* event) { ++cluster_.world.counts[event]; }

  SimulatedCluster cluster_;
  FaultInjector fault_injector_;
  absl::Status broken_;
  std::map<uint64_t, Truth> truths_;
  std::map<std::string, absl::Time> let_go_;  // When each name was last unloaded.
  std::set<uint64_t> refused_;
  std::set<uint64_t> committed_;
  v1::LoadRequest last_;
  bool committing_ = false;  // The first host has just committed: the best time for a restart.
};

}  // namespace

absl::Status RunChaos(uint64_t seed, std::map<std::string, int>& counts,
                      const std::function<void(internal::Command&)>& sabotage) {
  Chaos chaos(seed, sabotage);
  const absl::Status verdict = chaos.Run();
  for (const auto& [event, count] : chaos.counts()) counts[event] += count;
  return Annotate(verdict, absl::StrCat("seed ", seed));
}

}  // namespace weightlift
