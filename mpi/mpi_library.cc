#include "mpi/mpi_library.h"

#include <dlfcn.h>

#include "absl/strings/str_cat.h"

namespace weightlift {

absl::StatusOr<MpiLibrary> LoadMpi() {
  // Global, since its plug-ins look for its symbols.
  void* library = dlopen("libmpi.so.40", RTLD_LAZY | RTLD_GLOBAL);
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
  find("ompi_mpi_byte", mpi.byte_type);
  find("ompi_mpi_int", mpi.int_type);
  if (complete) return mpi;
  return absl::FailedPreconditionError(
      absl::StrCat("this process was started as an MPI rank, but cannot load Open MPI (",
                   dlerror(),  // NOLINT(concurrency-mt-unsafe): glibc keeps it per thread.
                   "); install Open MPI 4 or 5, or add it to LD_LIBRARY_PATH"));
}

}  // namespace weightlift
