// Open MPI, loaded at run time so that only mpirun needs it.
#pragma once

#define OMPI_SKIP_MPICXX
#include <mpi.h>

#include "absl/status/statusor.h"

#define WL_MPI_FUNCTIONS(X)  \
  X(MPI_Abort)               \
  X(MPI_Allgather)           \
  X(MPI_Allgatherv)          \
  X(MPI_Comm_dup)            \
  X(MPI_Comm_free)           \
  X(MPI_Comm_rank)           \
  X(MPI_Comm_set_errhandler) \
  X(MPI_Comm_size)           \
  X(MPI_Finalize)            \
  X(MPI_Get_count)           \
  X(MPI_Ibarrier)            \
  X(MPI_Init_thread)         \
  X(MPI_Iprobe)              \
  X(MPI_Irecv)               \
  X(MPI_Issend)              \
  X(MPI_Recv)                \
  X(MPI_Test)                \
  X(MPI_Testsome)

namespace weightlift {

// A table of Open MPI's entry points and predefined handles.
struct MpiLibrary {
// NOLINTNEXTLINE(bugprone-macro-parentheses): `name` is declared here.
#define WL_DECLARE(name) decltype(&::name) name = nullptr;
  WL_MPI_FUNCTIONS(WL_DECLARE)  // NOLINT(readability-identifier-naming): as in MPI.
#undef WL_DECLARE

  // In Open MPI, the predefined handles are addresses within the library.
  MPI_Comm world = nullptr;
  MPI_Comm self = nullptr;
  MPI_Errhandler errors_are_fatal = nullptr;
  MPI_Datatype byte_type = nullptr;
  MPI_Datatype int_type = nullptr;
};

// The library stays loaded.
absl::StatusOr<MpiLibrary> LoadMpi();

}  // namespace weightlift
