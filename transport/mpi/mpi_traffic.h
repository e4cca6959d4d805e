// The messages that are on their way between this rank and others.
//
// A payload is announced by a control message, a Note, and sent at once, fragment by fragment,
// under a tag of its own. MPI holds it back until the receiver, once it has a slot, posts the
// receives. Another Note returns the credit.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "base/waker.h"
#include "transport/mpi/mpi_library.h"
#include "transport/port_core.h"

namespace weightlift {

// The MPI transport's progress engine on one rank. Only the thread that joined the group may call
// it, except where a method says otherwise.
class MpiTraffic : public std::enable_shared_from_this<MpiTraffic> {
 public:
  // All ranks make one.
  explicit MpiTraffic(const MpiLibrary& mpi);

  // These three are thread-safe.
  PortTable& ports() { return ports_; }
  const Waker& waker() const { return waker_; }
  void Send(int to, uint64_t load, const Label& label, Fragments payload, PeerLink::Done done);

  // Makes what progress it can without waiting. False if there was none.
  bool Turn();

  // Whether MPI may have bytes to move.
  bool IsMoving() const { return !requests_.empty(); }

  // Ends all traffic, together with the other ranks.
  void Leave();

 private:
  // A control message: the announcement of a payload, or the receiver's answer to one.
  struct Note {
    enum Kind : uint32_t { kPayload, kCredit, kNoSuchPort, kOversize };

    Kind kind = kPayload;
    int tag = 0;
    uint64_t load = 0;
    uint64_t bytes = 0;
    Label label{};
    // Of the fragments, and then zeros.
    std::array<int, kMaxFragments> sizes{};
  };
  // A message in flight. It calls `done` once its MPI request has completed and it is answered.
  struct Flight {
    ~Flight() { done(status); }

    PeerLink::Done done;
    absl::Status status;
  };
  using Task = absl::AnyInvocable<void()>;

  // Queues a task for Turn, from any thread. After Leave the task is dropped.
  void Post(Task task);
  MPI_Request* NewRequest(Task on_complete);
  void Tell(int rank, const Note& note);
  void Hear(int from, const Note& note);
  void Receive(int from, const Note& note, const std::shared_ptr<PortCore>& port,
               const PortCore::Slot& slot);
  void ReceiveInto(std::span<std::byte> room, int from, const Note& note, Task on_complete);
  void Drop(int from, const Note& note, Note::Kind why);
  void StartDrops();
  void Answer(int rank, int tag, Note::Kind kind);

  const MpiLibrary& mpi_;
  MPI_Comm communicator_ = nullptr;
  PortTable ports_;
  const Waker waker_;

  std::vector<MPI_Request> requests_;
  std::vector<Task> completions_;                   // One for each of `requests_`.
  std::map<int, std::shared_ptr<Flight>> flights_;  // Awaiting their credit, by tag.
  std::map<std::pair<int, int>, Note> announced_;   // Awaiting a slot, by rank and tag.
  std::deque<Task> waiting_drops_;
  int running_drops_ = 0;
  int last_tag_ = 0;
  bool leaving_ = false;

  std::mutex mutex_;
  std::vector<Task> tasks_;
  bool left_ = false;
};

}  // namespace weightlift
