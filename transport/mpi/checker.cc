// For tests: stands in front of Open MPI, through the standard's profiling interface, and ends a
// rank that breaks a rule which Open MPI lets pass. weightlift loads it as libmpi.so.40.
//
// With MPI_CHECKER_NO_THREADS set, it grants only MPI_THREAD_SINGLE.
#define OMPI_SKIP_MPICXX
#include <mpi.h>
#include <pthread.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <vector>

namespace {

// The least that MPI_TAG_UB may be.
constexpr int kLargestTag = 32767;

// The buffer of a request that has not completed.
struct Pending {
  uintptr_t begin = 0;
  uintptr_t end = 0;
  bool written = false;
};

// What the checker tracks: the one thread that may call MPI, and what is still open.
struct Ledger {
  pthread_t thread = pthread_self();
  std::multimap<MPI_Request, Pending> requests;
  int communicators = 0;
};

// Null before MPI_Init_thread and after MPI_Finalize.
Ledger* ledger = nullptr;

void Require(bool holds, const char* otherwise) {
  if (holds) return;
  std::fprintf(stderr, "MPI checker: %s\n", otherwise);
  std::_Exit(1);
}

void CheckCall(MPI_Comm communicator = MPI_COMM_SELF) {
  Require(ledger != nullptr, "a call before MPI_Init_thread or after MPI_Finalize");
  Require(pthread_equal(ledger->thread, pthread_self()) != 0, "a call from a second thread");
  MPI_Errhandler handler = nullptr;
  PMPI_Comm_get_errhandler(communicator, &handler);
  Require(handler == MPI_ERRORS_ARE_FATAL, "a call whose error would go unnoticed");
  PMPI_Errhandler_free(&handler);
}

Pending CheckTransfer(const void* buffer, int count, MPI_Datatype type, int tag,
                      MPI_Comm communicator, bool written) {
  CheckCall(communicator);
  Require(type == MPI_BYTE, "the checker knows only bytes");
  Require(tag >= 0 && tag <= kLargestTag, "a tag that is not portable");
  const auto begin = reinterpret_cast<uintptr_t>(buffer);
  const Pending own{.begin = begin, .end = begin + count, .written = written};
  for (const auto& [request, other] : ledger->requests) {
    Require(own.end <= other.begin || other.end <= own.begin || !(own.written || other.written),
            "a receive shares its buffer with another pending operation");
  }
  return own;
}

int Track(int result, const MPI_Request* request, const Pending& pending) {
  ledger->requests.emplace(*request, pending);
  return result;
}

void Forget(MPI_Request request) {
  const auto found = ledger->requests.find(request);
  if (found != ledger->requests.end()) ledger->requests.erase(found);
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

int MPI_Init_thread(int* count, char*** words, int wanted, int* granted) {
  ledger = new Ledger;
  const int result = PMPI_Init_thread(count, words, wanted, granted);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing changes the environment meanwhile.
  if (std::getenv("MPI_CHECKER_NO_THREADS") != nullptr) *granted = MPI_THREAD_SINGLE;
  // As a launcher may arrange.
  PMPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  PMPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
  return result;
}

int MPI_Finalize() {
  CheckCall();
  Require(ledger->requests.empty(), "a request is pending at MPI_Finalize");
  Require(ledger->communicators == 0, "a communicator was not freed");
  delete ledger;
  ledger = nullptr;
  std::fputs("MPI checker: passed\n", stderr);
  return PMPI_Finalize();
}

int MPI_Comm_dup(MPI_Comm communicator, MPI_Comm* copy) {
  CheckCall(communicator);
  ++ledger->communicators;
  return PMPI_Comm_dup(communicator, copy);
}

int MPI_Comm_free(MPI_Comm* communicator) {
  CheckCall(*communicator);
  --ledger->communicators;
  return PMPI_Comm_free(communicator);
}

int MPI_Issend(const void* buffer, int count, MPI_Datatype type, int to, int tag,
               MPI_Comm communicator, MPI_Request* request) {
  const Pending pending = CheckTransfer(buffer, count, type, tag, communicator, /*written=*/false);
  return Track(PMPI_Issend(buffer, count, type, to, tag, communicator, request), request, pending);
}

int MPI_Irecv(void* buffer, int count, MPI_Datatype type, int from, int tag, MPI_Comm communicator,
              MPI_Request* request) {
  const Pending pending = CheckTransfer(buffer, count, type, tag, communicator, /*written=*/true);
  return Track(PMPI_Irecv(buffer, count, type, from, tag, communicator, request), request, pending);
}

int MPI_Ibarrier(MPI_Comm communicator, MPI_Request* request) {
  CheckCall(communicator);
  return Track(PMPI_Ibarrier(communicator, request), request, {});
}

int MPI_Iprobe(int from, int tag, MPI_Comm communicator, int* found, MPI_Status* status) {
  CheckCall(communicator);
  return PMPI_Iprobe(from, tag, communicator, found, status);
}

int MPI_Test(MPI_Request* request, int* complete, MPI_Status* status) {
  CheckCall();
  MPI_Request before = *request;
  const int result = PMPI_Test(request, complete, status);
  if (*complete != 0) Forget(before);
  return result;
}

int MPI_Testsome(int count, MPI_Request* requests, int* complete, int* indexes,
                 MPI_Status* statuses) {
  CheckCall();
  const std::vector<MPI_Request> before(requests, requests + count);
  const int result = PMPI_Testsome(count, requests, complete, indexes, statuses);
  for (int i = 0; i < *complete; ++i) Forget(before[indexes[i]]);
  return result;
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
