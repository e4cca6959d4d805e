#include "transport/mpi/mpi_traffic.h"

#include <chrono>
#include <climits>
#include <thread>
#include <utility>

#include "absl/log/check.h"

namespace weightlift {
namespace {

constexpr int kNoteTag = 0;
constexpr int kLastTag = 32767;  // All that MPI promises.
// How many refused payloads are drained at once. Several, so that one sender that has paused does
// not hold up the refusals of the others.
constexpr int kMostDrops = 4;

}  // namespace

MpiTraffic::MpiTraffic(const MpiLibrary& mpi) : mpi_(mpi) {
  mpi_.MPI_Comm_dup(mpi_.world, &communicator_);
}

void MpiTraffic::Post(Task task) {
  const std::scoped_lock lock(mutex_);
  if (left_) return;
  tasks_.push_back(std::move(task));
  if (tasks_.size() == 1) waker_.Wake();
}

MPI_Request* MpiTraffic::NewRequest(Task on_complete) {
  completions_.push_back(std::move(on_complete));
  return &requests_.emplace_back();
}

void MpiTraffic::Tell(int rank, const Note& note) {
  auto kept = std::make_shared<Note>(note);
  mpi_.MPI_Issend(kept.get(), sizeof(Note), mpi_.byte_type, rank, kNoteTag, communicator_,
                  NewRequest([kept] {}));
}

void MpiTraffic::Send(int to, uint64_t load, const Label& label, Fragments payload,
                      PeerLink::Done done) {
  CHECK_LE(BytesOf(payload), size_t{INT_MAX});
  auto flight = std::make_shared<Flight>(std::move(done), LinkClosedError());
  Post(
      [=, this, flight = std::move(flight), payload = std::vector(payload.begin(), payload.end())] {
        if (leaving_) return;
        if (flights_.size() == kLastTag) {
          flight->status = absl::ResourceExhaustedError("too many messages are on their way");
          return;
        }
        do {
          last_tag_ = last_tag_ % kLastTag + 1;
        } while (!flights_.emplace(last_tag_, flight).second);
        Note note{.tag = last_tag_, .load = load, .bytes = BytesOf(payload), .label = label};
        for (size_t i = 0; i < payload.size(); ++i)
          note.sizes[i] = static_cast<int>(payload[i].size());
        Tell(to, note);
        for (size_t i = 0; i < payload.size(); ++i) {
          mpi_.MPI_Issend(payload[i].data(), note.sizes[i], mpi_.byte_type, to, last_tag_,
                          communicator_, NewRequest([flight] {}));
        }
      });
}

void MpiTraffic::Hear(int from, const Note& note) {
  if (note.kind != Note::kPayload) {
    const auto flight = flights_.extract(note.tag);
    CHECK(!flight.empty());
    flight.mapped()->status = note.kind == Note::kCredit     ? absl::OkStatus()
                              : note.kind == Note::kOversize ? ErrorOf(Refusal::kOversize)
                                                             : ErrorOf(Refusal::kNoSuchPort);
    return;
  }
  const std::shared_ptr<PortCore> port = leaving_ ? nullptr : ports_.Find(note.load);
  if (port == nullptr) return Drop(from, note, Note::kNoSuchPort);
  if (note.bytes > port->options().message_bytes) return Drop(from, note, Note::kOversize);
  announced_.emplace(std::pair(from, note.tag), note);
  port->AwaitSlot([self = shared_from_this(), from, note, port](const PortCore::Slot& slot) {
    self->Post([traffic = self.get(), from, note, port, slot] {
      traffic->Receive(from, note, port, slot);
    });
  });
}

void MpiTraffic::Receive(int from, const Note& note, const std::shared_ptr<PortCore>& port,
                         const PortCore::Slot& slot) {
  if (announced_.erase({from, note.tag}) == 0) return;  // Leave has dropped it.
  if (slot == nullptr) return Drop(from, note, Note::kNoSuchPort);
  const std::span<std::byte> room = port->RoomOf(slot).first(note.bytes);
  const auto deliver = [=, this] {
    port->Deliver(slot, note.label, {room},
                  [self = shared_from_this(), from, tag = note.tag](bool delivered) {
                    self->Post([traffic = self.get(), from, tag, delivered] {
                      traffic->Answer(from, tag, delivered ? Note::kCredit : Note::kNoSuchPort);
                    });
                  });
  };
  ReceiveInto(room, from, note, deliver);
}

void MpiTraffic::ReceiveInto(std::span<std::byte> room, int from, const Note& note,
                             Task on_complete) {
  const auto shared =
      std::make_shared<std::pair<uint64_t, Task>>(note.bytes, std::move(on_complete));
  for (const int size : note.sizes) {
    if (size == 0) break;
    mpi_.MPI_Irecv(room.data(), size, mpi_.byte_type, from, note.tag, communicator_,
                   NewRequest([shared, size] {
                     auto& [missing, when_whole] = *shared;
                     missing -= size;
                     if (missing == 0) when_whole();
                   }));
    room = room.subspan(size);
  }
}

void MpiTraffic::Drop(int from, const Note& note, Note::Kind why) {
  // Receives may not share a buffer even if nobody reads it, so they take turns to bound memory.
  waiting_drops_.emplace_back([this, from, note, why] {
    auto bin = std::make_shared<std::vector<std::byte>>(note.bytes);
    const auto finish = [this, bin, from, tag = note.tag, why] {
      Answer(from, tag, why);
      --running_drops_;
      StartDrops();
    };
    ReceiveInto(*bin, from, note, finish);
  });
  StartDrops();
}

void MpiTraffic::StartDrops() {
  for (; running_drops_ < kMostDrops && !waiting_drops_.empty(); ++running_drops_) {
    waiting_drops_.front()();
    waiting_drops_.pop_front();
  }
}

void MpiTraffic::Answer(int rank, int tag, Note::Kind kind) {
  // Every rank is about to leave, and past the barrier nothing more may be sent.
  if (!leaving_) Tell(rank, {.kind = kind, .tag = tag});
}

bool MpiTraffic::Turn() {
  std::vector<Task> due;
  {
    const std::scoped_lock lock(mutex_);
    due.swap(tasks_);
  }
  bool any = false;
  for (int found = 0;; any = true) {
    MPI_Status status;
    mpi_.MPI_Iprobe(MPI_ANY_SOURCE, kNoteTag, communicator_, &found, &status);
    if (found == 0) break;
    Note note;
    mpi_.MPI_Recv(&note, sizeof(note), mpi_.byte_type, status.MPI_SOURCE, kNoteTag, communicator_,
                  &status);
    Hear(status.MPI_SOURCE, note);
  }
  if (!requests_.empty()) {
    std::vector<int> complete(requests_.size());
    int count = 0;
    mpi_.MPI_Testsome(static_cast<int>(requests_.size()), requests_.data(), &count, complete.data(),
                      MPI_STATUSES_IGNORE);
    for (int i = 0; i < count; ++i) {
      due.push_back(std::exchange(completions_[complete[i]], nullptr));
      requests_[complete[i]] = nullptr;
    }
    std::erase(requests_, nullptr);
    std::erase(completions_, nullptr);
  }
  for (Task& task : due) std::exchange(task, nullptr)();
  return any || !due.empty();
}

void MpiTraffic::Leave() {
  leaving_ = true;
  for (const auto& [key, note] : std::exchange(announced_, {})) {
    Drop(key.first, note, Note::kNoSuchPort);
  }
  const auto settle = [&] {
    while (IsMoving()) {
      if (!Turn()) std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  };
  // A synchronous send completes only once it is being received. So when every rank has seen its
  // own complete, and then its receives, nothing is in flight, as MPI_Finalize demands.
  settle();
  mpi_.MPI_Ibarrier(communicator_, NewRequest([] {}));
  settle();
  mpi_.MPI_Comm_free(&communicator_);
  flights_.clear();
  std::vector<Task> dropped;  // Released after the lock.
  const std::scoped_lock lock(mutex_);
  left_ = true;
  dropped.swap(tasks_);
}

}  // namespace weightlift
