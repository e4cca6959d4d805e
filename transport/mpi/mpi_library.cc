#include "transport/mpi/mpi_library.h"

#include <dlfcn.h>

#include <cstdlib>

#include "absl/strings/str_cat.h"

namespace weightlift {

absl::StatusOr<MpiLibrary> LoadMpi() {
  // Global, since its plug-ins look for its symbols.
  constexpr int kFlags = RTLD_LAZY | RTLD_GLOBAL;
  // Open MPI 5's mpirun says where its own library is, which need not be on any search path.
  const char* folder = std::getenv("OMPI_LIBDIR_LOC");
  void* library = folder ? dlopen(absl::StrCat(folder, "/libmpi.so.40").c_str(), kFlags) : nullptr;
  if (library == nullptr) library = dlopen("libmpi.so.40", kFlags);
  bool complete = library != nullptr;
  const auto find = [&]<typename T>(const char* name, T& target) {
    if (complete) target = reinterpret_cast<T>(dlsym(library, name));
    complete = target != nullptr;
  };
  MpiLibrary mpi;
#define WL_FIND(name) find(#name, mpi.name);
  WL_MPI_FUNCTIONS(WL_FIND)
#undef WL_FIND
  find("ompi_mpi_comm_world", mpi.world);
  find("ompi_mpi_comm_self", mpi.self);
  find("ompi_mpi_errors_are_fatal", mpi.errors_are_fatal);
  find("ompi_mpi_byte", mpi.byte_type);
  find("ompi_mpi_int", mpi.int_type);
  if (complete) return mpi;
  return absl::FailedPreconditionError(
      absl::StrCat("this process was started as an MPI rank, but cannot load Open MPI (",
                   dlerror(),  // NOLINT(concurrency-mt-unsafe): glibc keeps it per thread.
                   "); install Open MPI 4 or 5, or add it to LD_LIBRARY_PATH"));
}

}  // namespace weightlift
