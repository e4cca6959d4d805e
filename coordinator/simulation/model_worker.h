#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "base/units.h"
#include "coordinator/simulation/model_sender.h"
#include "coordinator/simulation/model_world.h"
#include "loader/plan/name_history.h"
#include "weightlift/internal/control.pb.h"

namespace weightlift {

// A worker with no threads and no files: it follows control.proto, and works when it is told to.
// It has one GPU of a fixed size. What it sends and receives, it counts in messages.
class ModelWorker {
 public:
  // The worker's machine: what outlasts a restart.
  struct Machine {
    uint64_t capacity = 0;
    uint64_t staging_capacity = kGiB;
    std::optional<uint32_t> host_index;
    ModelFiles files;
    bool shared_storage = false;
    bool has_peer_address = true;
    ModelSender::Pace pace;
    NameHistories histories;
    // As WorkerState.machine. Empty for a machine of its own.
    std::string name;
  };

  // A simulated load task.
  struct LoadTask {
    internal::LoadRecord record;
    internal::LoadTaskState::Phase phase = internal::LoadTaskState::SCANNING;
    // The memory that it holds, and that it will hold.
    uint64_t bytes = 0;
    uint64_t planned_bytes = 0;
    uint64_t steps = 0;
    uint32_t clients = 0;
    bool dirty = false;
    std::set<uint64_t> replaces;
    absl::Status error;

    // Its rank when it prepared, and the files that the load was planned for.
    uint32_t host = 0;
    std::vector<StoredFile> planned_files;
    bool scanned = false;
    std::set<uint32_t> hashed;

    std::optional<ModelSender> sender;
    std::set<std::pair<uint32_t, uint64_t>> lacking;  // Source id and block.
    uint64_t blocks_read = 0;
    uint64_t blocks_received = 0;
    // The last survey and its answer.
    internal::ExchangeState survey;
  };

  // A simulated peer transfer, from the resident load `source`.
  struct PeerTransfer {
    uint64_t source = 0;
    ModelSender sender;
    bool failed = false;
  };

  // The world outlives the worker.
  ModelWorker(ModelWorld& world, std::string id, uint64_t incarnation, Machine its_machine)
      : machine(std::move(its_machine)),
        world_(&world),
        id_(std::move(id)),
        incarnation_(incarnation) {}

  void Handle(const internal::Command& command);
  // Takes each load task that is at work one phase on, or an exchange one turn.
  void Work();
  // As ModelWorld::send.
  bool Accept(const ModelChunk& chunk);
  // Fails each load task that is at work. Returns whether there was one.
  bool Fail(const absl::Status& error);
  // Attaches to the newest committed load task, which a trainer then owns. Returns whether there
  // was one.
  bool Attach(bool trainer = false);
  void DetachAll();

  internal::WorkerMessage State();
  // The state that opens a connection.
  internal::WorkerMessage FirstState();
  std::vector<internal::WorkerMessage> TakeAnswers() { return std::exchange(answers_, {}); }

  const std::string& id() const { return id_; }
  uint64_t incarnation() const { return incarnation_; }
  std::string address() const;
  uint64_t used_bytes() const;
  bool IsExchanging() const;
  const std::map<uint64_t, LoadTask>& load_tasks() const { return load_tasks_; }
  const std::map<uint64_t, PeerTransfer>& peer_transfers() const { return peer_transfers_; }

  Machine machine;

 private:
  void HandlePeerTransfer(const internal::Command& command);
  void Prepare(const internal::Command::Prepare& prepare, LoadTask& load_task);
  void Hash(const internal::Command::Hash& hash, LoadTask& load_task);
  void Stage(const internal::Command::Stage& stage, LoadTask& load_task);
  void Answer(const LoadTask& load_task);
  void AnswerScan(const LoadTask& load_task);
  bool IsProven(const LoadTask& load_task, uint32_t file) const;
  void ReadFile(const LoadTask& load_task, uint32_t file);
  void Exchange(LoadTask& load_task);
  void SendResident(PeerTransfer& peer_transfer);

  ModelWorld* world_;
  std::string id_;
  uint64_t incarnation_;
  uint64_t sequence_ = 0;
  std::map<uint64_t, LoadTask> load_tasks_;
  std::map<uint64_t, PeerTransfer> peer_transfers_;
  std::vector<internal::WorkerMessage> answers_;
};

// A request to replicate a checkpoint of `mebibytes`, an even number, onto the workers.
v1::LoadRequest ModelRequest(const std::string& name, uint64_t mebibytes,
                             const std::vector<std::string>& workers);

}  // namespace weightlift
