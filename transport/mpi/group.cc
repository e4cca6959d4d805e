#include "transport/mpi/group.h"

#include <dlfcn.h>

#include <climits>
#include <cstdlib>
#include <list>
#include <numeric>
#include <set>
#include <thread>
#include <utility>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "base/machine.h"
#include "base/status.h"
#include "transport/mpi/finalizer.h"
#include "transport/mpi/launcher.h"
#include "transport/mpi/mpi_library.h"

namespace weightlift {
namespace {

// The Group of a process that runs alone, without MPI.
class SoleProcess final : public Group {
 public:
  int rank() const override { return 0; }
  int size() const override { return 1; }
  const MpiLibrary* library() const override { return nullptr; }
  std::vector<std::string> AllGather(const std::string& bytes) override { return {bytes}; }
  void Send(int to, int /*tag*/, std::shared_ptr<const std::string> /*bytes*/) override {
    CHECK_EQ(to, -1) << "there is no other rank";
  }
  std::optional<Message> Poll() override { return std::nullopt; }
  void Abort(int exit_status) override { std::_Exit(exit_status); }
};

// The Group of MPI_COMM_WORLD. Its destruction finalizes MPI.
class MpiGroup final : public Group {
 public:
  // MPI has been initialised.
  explicit MpiGroup(const MpiLibrary& mpi) : mpi_(mpi) {
    // No call's result is looked at, and the launcher may have chosen a handler that returns.
    mpi_.MPI_Comm_set_errhandler(mpi_.world, mpi_.errors_are_fatal);
    mpi_.MPI_Comm_set_errhandler(mpi_.self, mpi_.errors_are_fatal);
    mpi_.MPI_Comm_rank(mpi_.world, &rank_);
    mpi_.MPI_Comm_size(mpi_.world, &size_);
  }

  ~MpiGroup() override {
    const MpiFinalizer finalizer;
    // A synchronous send completes only once it is being received. So when every rank has seen its
    // own complete, and then its receives, nothing is in flight, as MPI_Finalize demands.
    while (!sends_.empty()) Idle();
    MPI_Request barrier = nullptr;
    mpi_.MPI_Ibarrier(mpi_.world, &barrier);
    while (!IsComplete(barrier) || !receives_.empty()) Idle();
    mpi_.MPI_Finalize();
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  const MpiLibrary* library() const override { return &mpi_; }

  std::vector<std::string> AllGather(const std::string& bytes) override {
    const int count = CountOf(bytes.size());
    std::vector<int> counts(size_);
    mpi_.MPI_Allgather(&count, 1, mpi_.int_type, counts.data(), 1, mpi_.int_type, mpi_.world);
    std::string joined(CountOf(std::accumulate(counts.begin(), counts.end(), size_t{0})), '\0');
    std::vector<int> offsets(size_);
    std::exclusive_scan(counts.begin(), counts.end(), offsets.begin(), 0);
    mpi_.MPI_Allgatherv(bytes.data(), count, mpi_.byte_type, joined.data(), counts.data(),
                        offsets.data(), mpi_.byte_type, mpi_.world);
    std::vector<std::string> all;
    all.reserve(size_);
    for (int i = 0; i < size_; ++i) all.push_back(joined.substr(offsets[i], counts[i]));
    return all;
  }

  void Send(int to, int tag, std::shared_ptr<const std::string> bytes) override {
    Sending& send = sends_.emplace_back(to, std::move(bytes));
    mpi_.MPI_Issend(send.bytes->data(), CountOf(send.bytes->size()), mpi_.byte_type, to, tag,
                    mpi_.world, &send.request);
  }

  std::optional<Message> Poll() override {
    ForgetSent();
    do {
      if (std::optional<Message> message = TakeReceived()) return message;
    } while (StartReceive());
    return std::nullopt;
  }

  // mpirun ends the others for a rank that merely exits, and would run MPI_Abort's notice into our
  // last line. Another launcher may leave them running.
  void Abort(int exit_status) override {
    const bool under_mpirun = !EnvironmentVariable("OMPI_COMM_WORLD_SIZE").empty();
    if (!under_mpirun) mpi_.MPI_Abort(mpi_.world, exit_status);
    std::_Exit(exit_status);
  }

 private:
  struct Sending {
    int to = 0;
    std::shared_ptr<const std::string> bytes;
    MPI_Request request = nullptr;
  };

  struct Receiving {
    Message message;
    MPI_Request request = nullptr;
  };

  static int CountOf(size_t bytes) {
    CHECK_LE(bytes, size_t{INT_MAX});
    return static_cast<int>(bytes);
  }

  // Drops the completed sends. An MPI_Test that fails may yield the core, so this does not look
  // past a rank's first pending send: those pile up while the rank is stalled.
  void ForgetSent() {
    std::set<int> behind;
    sends_.remove_if([&](Sending& send) {
      if (behind.contains(send.to)) return false;
      if (IsComplete(send.request)) return true;
      behind.insert(send.to);
      return false;
    });
  }

  // False if no message has begun to arrive. The rest of one may need more calls by its sender, so
  // MPI_Recv could wait for ever on a rank that has stalled.
  bool StartReceive() {
    int found = 0;
    MPI_Status status;
    mpi_.MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, mpi_.world, &found, &status);
    if (found == 0) return false;
    int count = 0;
    mpi_.MPI_Get_count(&status, mpi_.byte_type, &count);
    auto& [message, request] = receives_.emplace_back(
        Message{status.MPI_SOURCE, status.MPI_TAG, std::string(count, '\0')});
    mpi_.MPI_Irecv(message.bytes.data(), count, mpi_.byte_type, message.from, message.tag,
                   mpi_.world, &request);
    return true;
  }

  // A message that is whole, and has none from the same rank ahead of it.
  std::optional<Message> TakeReceived() {
    std::set<int> ranks;
    for (auto receive = receives_.begin(); receive != receives_.end(); ++receive) {
      if (!ranks.insert(receive->message.from).second || !IsComplete(receive->request)) continue;
      Message message = std::move(receive->message);
      receives_.erase(receive);
      return message;
    }
    return std::nullopt;
  }

  bool IsComplete(MPI_Request& request) const {
    int complete = 0;
    MPI_Status status;
    mpi_.MPI_Test(&request, &complete, &status);
    return complete != 0;
  }

  void Idle() {
    if (!Poll().has_value()) std::this_thread::sleep_for(std::chrono::microseconds(200));
  }

  MpiLibrary mpi_;
  int rank_ = 0;
  int size_ = 0;
  std::list<Sending> sends_;
  std::list<Receiving> receives_;
};

absl::StatusOr<std::unique_ptr<MpiGroup>> InitialiseMpi(const MpiLibrary& mpi) {
  int granted = 0;
  const int error = mpi.MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &granted);
  if (error != MPI_SUCCESS) {
    return absl::FailedPreconditionError(absl::StrCat("MPI_Init_thread failed with error ", error));
  }
  auto group = std::make_unique<MpiGroup>(mpi);
  if (granted >= MPI_THREAD_FUNNELED) return group;
  return absl::FailedPreconditionError(
      "the MPI library allows no threads beside its own; use one that grants MPI_THREAD_FUNNELED");
}

// Open MPI spends over a second looking for networks, of which ranks on one machine need none.
absl::StatusOr<std::unique_ptr<MpiGroup>> StartMpi(const MpiLibrary& mpi, bool one_machine) {
  constexpr const char* kPml = "OMPI_MCA_pml";
  constexpr const char* kBtl = "OMPI_MCA_btl";
  if (!one_machine || !EnvironmentVariable(kPml).empty() || !EnvironmentVariable(kBtl).empty()) {
    return InitialiseMpi(mpi);
  }
  // NOLINTBEGIN(concurrency-mt-unsafe): we have started no thread so far.
  setenv(kPml, "ob1", 1);
  setenv(kBtl, "^tcp,ofi,uct,openib,usnic", 1);
  auto group = InitialiseMpi(mpi);
  // A command that runs after the load makes its own choice.
  unsetenv(kPml);
  unsetenv(kBtl);
  // NOLINTEND(concurrency-mt-unsafe)
  return group;
}

// Open MPI makes a process that cannot reach its launcher's server a job of its own, in silence.
bool HasReachedPmixServer() {
  void* const is_connected = dlsym(RTLD_DEFAULT, "PMIx_tool_is_connected");  // Also for clients.
  return is_connected != nullptr && reinterpret_cast<bool (*)()>(is_connected)();
}

// All ranks call it, and get the same result.
absl::Status CheckAgainstLauncher(Group& group, const LaunchedTask& task) {
  std::string own;
  if (task.rank != group.rank() || task.tasks.value_or(group.size()) != group.size()) {
    own = absl::StrCat("the MPI library takes ", task.ToString(), " for rank ", group.rank(),
                       " of ", group.size(), "; use a launcher that belongs to that library");
  }
  for (const std::string& mismatch : group.AllGather(own)) {
    if (!mismatch.empty()) return absl::FailedPreconditionError(mismatch);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Group>> JoinGroup() {
  const std::optional<LaunchedTask> task = FindMpiTask();
  if (!task.has_value()) return std::make_unique<SoleProcess>();
  WL_ASSIGN_OR_RETURN(const MpiLibrary mpi, LoadMpi());
  const bool under_mpirun = task->launcher == kMpirun;
  const bool one_machine = under_mpirun && EnvironmentVariable("OMPI_COMM_WORLD_LOCAL_SIZE") ==
                                               absl::StrCat(*task->tasks);
  WL_ASSIGN_OR_RETURN(auto group, StartMpi(mpi, one_machine));
  absl::Status agreement = CheckAgainstLauncher(*group, *task);
  if (group->size() > 1 || HasReachedPmixServer()) {
    WL_RETURN_IF_ERROR(agreement);
    return group;
  }
  // Never destroyed: PMIx 5 crashes in MPI_Finalize if its server was absent.
  [[maybe_unused]] static const Group* const abandoned = group.release();
  if (under_mpirun) return agreement;
  return std::make_unique<SoleProcess>();
}

}  // namespace weightlift
