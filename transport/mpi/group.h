// The processes of one launch: the ranks of mpirun, or one process alone.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace weightlift {

struct MpiLibrary;

// A process group, like MPI_COMM_WORLD. Only the thread that joined it may use it. Messages from
// one rank to another arrive in order. A failure of the transport itself ends the job.
class Group {
 public:
  // A message received from another rank.
  struct Message {
    int from = 0;
    int tag = 0;
    std::string bytes;
  };

  // Waits for all ranks to get this far, and drops the messages that nobody has received.
  virtual ~Group() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Null without MPI.
  virtual const MpiLibrary* library() const = 0;

  // Every rank's `bytes`, by rank. Waits for them.
  virtual std::vector<std::string> AllGather(const std::string& bytes) = 0;

  // Sends to another rank. Does not wait.
  virtual void Send(int to, int tag, std::shared_ptr<const std::string> bytes) = 0;

  // The next received message, if any. Does not wait. Messages make progress only while this is
  // being called.
  virtual std::optional<Message> Poll() = 0;

  // Ends all ranks and waits for none. It does not return.
  virtual void Abort(int exit_status) = 0;
};

// Joins the MPI job that started this process, if one did and it may have other ranks. MPI is
// loaded only then, and must agree with the launcher on rank and size. A task that MPI cannot join
// to the others gets a group of one: see FindUnjoinedTask.
absl::StatusOr<std::unique_ptr<Group>> JoinGroup();

}  // namespace weightlift
