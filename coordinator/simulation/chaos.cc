#include "coordinator/simulation/chaos.h"

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "coordinator/listing.h"
#include "coordinator/model_view.h"
#include "coordinator/simulation/cluster.h"
#include "loader/base/status.h"

namespace weightlift {
namespace {

using internal::Part;

constexpr int kWorkers = 4;
constexpr uint64_t kCapacityMiB = 16;

class Chaos {
 public:
  explicit Chaos(uint64_t seed) : cluster_(seed, kWorkers, kCapacityMiB * kMiB) {
    cluster_.on_command = [this](const ModelWorker& worker, const internal::Command& command) {
      Inspect(worker, command);
      return true;
    };
  }

  absl::Status Run() {
    cluster_.weather = {.loss = 0.1 * static_cast<double>(cluster_.Below(3)),
                        .duplication = 0.1,
                        .longest_delay = absl::Milliseconds(200 * cluster_.Below(4))};
    for (int tick = 0; tick < 300 && broken_.ok(); ++tick) {
      if (cluster_.Chance(0.07)) Request();
      Disturb();
      Step();
    }
    cluster_.weather = {};
    for (int host = 0; host < kWorkers; ++host) {
      cluster_.hosts()[host].stuck = false;
      cluster_.Connect(host);
    }
    Settle();
    CheckHealed();
    CheckNothingLeaked();
    return broken_;
  }

  const std::map<std::string, int>& counts() const { return cluster_.counts; }

 private:
  // What really happened to a load, whatever the coordinator believes.
  struct Truth {
    internal::LoadRecord record;
    std::set<std::string> staged;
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
    request.set_replace(cluster_.Chance(0.25));
    request.set_request_id(absl::StrCat(cluster_.Below(UINT64_MAX)));
    request.set_wait_seconds(5);
    return request;
  }

  void Disturb() {
    if (cluster_.Chance(std::exchange(committing_, false) ? 0.15 : 0.004)) {
      cluster_.RestartCoordinator();
      Note("coordinator restarted");
    }
    const int index = static_cast<int>(cluster_.Below(kWorkers));
    SimulatedCluster::Host& host = cluster_.hosts()[index];
    if (cluster_.Chance(0.005)) {
      cluster_.RestartWorker(index);
      Note("worker restarted");
    }
    if (cluster_.Chance(0.015)) cluster_.Disconnect(index);
    if (cluster_.Chance(0.5)) cluster_.Connect(index);
    if (cluster_.Chance(host.stuck ? 0.03 : 0.002)) host.stuck = !host.stuck;
    if (cluster_.Chance(0.03) && host.worker.Fail(absl::DataLossError("bad"))) Note("read failed");
    if (cluster_.Chance(0.03) && host.worker.Attach()) Note("attached");
    if (cluster_.Chance(0.05)) host.worker.DetachAll();
  }

  void Inspect(const ModelWorker& worker, const internal::Command& command) {
    const auto part = worker.parts().find(command.load());
    if (part == worker.parts().end()) return;
    Truth& truth = truths_[command.load()];
    truth.record = part->second.record;
    const Part::Phase phase = part->second.phase;
    if (command.has_commit() && phase == Part::STAGED) {
      Require(std::cmp_equal(truth.staged.size(), truth.record.workers_size()),
              "a host committed before all had staged");
      committing_ = truth.committed.empty();
      truth.committed.insert(worker.id());
      const LoadEntry* entry = cluster_.coordinator().registry().Find(command.load());
      if (entry != nullptr && entry->recovered) Note("commit finished after a restart");
    }
    if (command.has_drop() && phase == Part::COMMITTED && truth.was_ready) {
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
    for (const SimulatedCluster::Host& host : cluster_.hosts()) {
      Require(host.worker.used_bytes() <= host.worker.capacity(), "a host was overcommitted");
      for (const auto& [id, part] : host.worker.parts()) {
        if (part.phase == Part::STAGED) truths_[id].staged.insert(host.worker.id());
      }
    }
    const Coordinator& coordinator = cluster_.coordinator();
    for (const auto& [id, entry] : coordinator.registry().all()) {
      if (absl::IsResourceExhausted(entry->load.outcome()) && refused_.insert(id).second) {
        Note("did not fit");
      }
      if (StateOf(entry->load, coordinator.fleet()) != v1::Model::READY) continue;
      if (!std::exchange(truths_[id].was_ready, true)) Note("ready");
      for (const std::string& worker : entry->load.record().workers()) {
        Require(PhaseOn(worker, id) == Part::COMMITTED, "a model is ready with a part missing");
      }
    }
  }

  Part::Phase PhaseOn(const std::string& worker, uint64_t load) {
    const auto& parts = cluster_.hosts()[std::stoi(worker.substr(1))].worker.parts();
    return parts.contains(load) ? parts.at(load).phase : Part::PHASE_UNSPECIFIED;
  }

  // Until the coordinator has been at rest for a while.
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
      for (const auto& [id, part] : host.worker.parts()) {
        const LoadEntry* entry = cluster_.coordinator().registry().Find(id);
        Require(entry != nullptr && part.phase == (entry->live() ? Part::COMMITTED : Part::RETIRED),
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
      Require(host.worker.parts().empty(), "memory leaked");
    }
    const auto last = cluster_.coordinator().Submit(
        ModelRequest("a", kCapacityMiB, {"w0", "w1", "w2", "w3"}), cluster_.now());
    Settle();
    Require(last.ok() && IsWhole((*last)->load, cluster_.coordinator().fleet()),
            "a load of all the memory failed");
  }

  void Note(const char* event) { ++cluster_.counts[event]; }

  SimulatedCluster cluster_;
  absl::Status broken_;
  std::map<uint64_t, Truth> truths_;
  std::map<std::string, absl::Time> let_go_;  // When each name was last unloaded.
  std::set<uint64_t> refused_;
  v1::LoadRequest last_;
  bool committing_ = false;  // The first host has just committed: the best time for a restart.
};

}  // namespace

absl::Status RunChaos(uint64_t seed, std::map<std::string, int>& counts) {
  Chaos chaos(seed);
  const absl::Status verdict = chaos.Run();
  for (const auto& [event, count] : chaos.counts()) counts[event] += count;
  return Annotate(verdict, absl::StrCat("seed ", seed));
}

}  // namespace weightlift
