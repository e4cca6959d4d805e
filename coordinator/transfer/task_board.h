// Who is to send which blocks of an exchange, and how far each has come.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/time/time.h"
#include "coordinator/transfer/block_runs.h"
#include "coordinator/transfer/file_proofs.h"
#include "loader/plan/read_assignments.h"

namespace weightlift {

// The table of an exchange's senders and their tasks. Senders are numbered: first the load's hosts,
// then the resident load's.
class TaskBoard {
 public:
  // A Task of exchange.proto, with its progress.
  struct Task {
    uint32_t source_id = kStorageSource;
    BlockRuns runs;
    std::optional<uint32_t> only_for;
    // Its sender was chosen for what it can reach, so no idle one steals from it.
    bool stays = false;
    // How often its blocks were taken from a sender that was stuck.
    int takeovers = 0;
    uint64_t id = 0;
    uint64_t started = 0;
    uint64_t done = 0;

    // A new task like this one, with these blocks.
    Task With(BlockRuns blocks) const {
      return {source_id, std::move(blocks), only_for, stays, takeovers};
    }
  };

  // One host or source peer: its tasks, health and recent rate.
  struct Sender {
    // Its unfinished tasks, by id.
    std::vector<Task> tasks;
    // The version of its orders, and their survey number.
    uint64_t version = 1;
    uint64_t survey = 0;

    bool present = false;
    // It is present, and has seen those orders.
    bool current = false;
    uint32_t reads = 0;
    // It has lost tasks for not moving, and is given more only if nobody else can do them.
    bool hung = false;
    // Blocks are being handed over to it.
    bool expecting = false;
    absl::Duration stuck_for;
    absl::Duration idle_for;
    // The blocks that it has done and the time that it has had tasks, the distant past counting
    // for less.
    double recent_blocks = 0;
    double recent_seconds = 0;

    uint64_t CountUnstarted() const;
    uint64_t CountUndone() const;
    bool IsIdle() const {
      return current && !hung && !expecting && reads == 0 && CountUnstarted() == 0;
    }
  };

  // `plan` and `proofs` outlive the board.
  TaskBoard(const ExchangePlan& plan, const FileProofs& proofs, uint32_t source_peers,
            const ReadAssignments& read_assignments);

  const ExchangePlan& plan() const { return plan_; }
  uint32_t hosts() const { return plan_.plan().hosts().size(); }
  uint32_t size() const { return senders_.size(); }
  const Sender& operator[](uint32_t sender) const { return senders_[sender]; }
  uint64_t reassigned_blocks() const { return reassigned_blocks_; }
  // Whether no task is left, with a sender or without.
  bool IsClear() const;

  bool IsSourcePeer(uint32_t sender) const { return sender >= hosts(); }
  bool CanSend(uint32_t sender, uint32_t source_id, uint32_t file) const;

  // Takes in what a sender that is present has reported, if anything. `elapsed` is the time that it
  // could have worked since the last call. Returns whether it has finished blocks.
  bool Observe(uint32_t index, const internal::ExchangeState* state, absl::Duration elapsed);
  // Takes all tasks from a sender that is not present.
  void MarkAbsent(uint32_t index);
  // Resets every `stuck_for`: whatever held the senders up was not their fault.
  void DiscountPause();

  void Assign(uint32_t index, Task task);
  // Cuts a task off at `block`. Once its sender has seen that, `to` gets what it has not started,
  // so that no block is read twice.
  void Split(uint32_t index, size_t which, uint64_t block, uint32_t to);
  // Takes what is not done of a task from a sender that is stuck.
  void TakeOver(uint32_t index, size_t which);
  // Finds senders for the tasks that have lost theirs. Those that find none wait if a host is
  // absent, and are otherwise left to the surveys.
  void PlaceOrphans();
  void WithdrawAll();
  // Withdraws all tasks, and has each host read for itself what it lacks.
  void ReadLocally();
  // Undoes that, for the blocks that some host has not come to.
  void ResumeExchange();
  // As in Orders.
  uint64_t withdrawn_before() const { return withdrawn_before_; }

  void RaiseSurvey(uint32_t host);
  // Gives the sender's orders a new version, so that it is current only after another report.
  void Renew(uint32_t index);

 private:
  // The tail of a task that Split has cut off, on its way to another sender.
  struct Handover {
    uint32_t from = 0;
    uint32_t to = 0;
    // The id of the task that was cut, and the version of the orders that say so.
    uint64_t id = 0;
    uint64_t version = 0;
    Task tail;
  };

  // Completes the handovers from this sender that it has seen, or all if it is absent (no state).
  void HandOver(uint32_t from, const internal::ExchangeState* state);
  // The healthy source peers that hold the source or, failing those, the hosts that may read the
  // file.
  std::vector<uint32_t> Candidates(uint32_t source_id, uint32_t file) const;
  // Returns the blocks that nobody can send.
  BlockRuns Place(const Task& task, std::vector<uint64_t>& backlogs);

  const ExchangePlan& plan_;
  const FileProofs& proofs_;
  std::vector<Sender> senders_;
  std::vector<Handover> handovers_;
  std::vector<Task> orphans_;
  bool orphans_tried_ = false;  // Tried with the senders that are present now.
  // What ReadLocally has withdrawn, with the senders.
  std::vector<std::pair<uint32_t, Task>> suspended_;
  uint64_t next_id_ = 1;
  uint64_t withdrawn_before_ = 0;
  uint64_t reassigned_blocks_ = 0;
};

}  // namespace weightlift
