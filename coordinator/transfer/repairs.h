// Resending the blocks that an exchange has failed to deliver.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "coordinator/transfer/task_board.h"

namespace weightlift {

// The repair loop of one host in an exchange: once all tasks are done, it asks the host what it
// still lacks (a survey), and has that sent.
class HostRepair {
 public:
  // For a host that is present and READING. `quiet` says that no task or relay is at work and that
  // every sender knows who is present; `all_here`, that no host is absent. An error means that the
  // host cannot be made whole, and does not name the host.
  absl::Status Advance(TaskBoard& board, uint32_t host, const internal::LoadTaskState& load_task,
                       bool quiet, bool all_here, absl::Time now);

 private:
  // Returns a file that nobody can send, if there is one.
  std::optional<uint32_t> AssignTasks(TaskBoard& board, uint32_t host,
                                      const internal::ExchangeState& state);
  std::optional<uint32_t> ChooseSender(const TaskBoard& board, uint32_t host, uint32_t source_id,
                                       uint32_t file) const;

  bool asked_ = false;
  absl::Time next_survey_ = absl::InfinitePast();
  uint64_t done_bytes_ = 0;
  // At the last round: what the host had, what it lacked, and which other host was to send first.
  uint64_t had_bytes_ = 0;
  uint64_t lacked_blocks_ = UINT64_MAX;
  std::optional<uint32_t> last_sender_;
  uint32_t rounds_ = 0;
  uint32_t fruitless_rounds_ = 0;
};

}  // namespace weightlift
