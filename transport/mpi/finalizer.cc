#include "transport/mpi/finalizer.h"

#include <fcntl.h>

#include <chrono>
#include <functional>
#include <string>
#include <thread>

#include "base/machine.h"

namespace weightlift {
namespace {

// Each job locks a byte of its own, since one server may run several.
struct flock JobLock(short type) {
  struct flock lock{};
  lock.l_type = type;
  lock.l_whence = SEEK_SET;
  lock.l_start =
      static_cast<off_t>(std::hash<std::string>()(EnvironmentVariable("PMIX_NAMESPACE")) >> 2U);
  lock.l_len = 1;
  return lock;
}

void SetLock(const Descriptor& folder, short type) {
  struct flock lock = JobLock(type);
  fcntl(folder.get(), F_OFD_SETLK, &lock);
}

// A folder cannot take a write lock, which one could block on, but F_OFD_GETLK tells what would
// conflict with one.
bool IsLockedByOthers(const Descriptor& folder) {
  struct flock lock = JobLock(F_WRLCK);
  return fcntl(folder.get(), F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

}  // namespace

MpiFinalizer::MpiFinalizer()
    : folder_(open(EnvironmentVariable("PMIX_SERVER_TMPDIR").c_str(),
                   O_RDONLY | O_DIRECTORY | O_CLOEXEC)) {
  SetLock(folder_, F_RDLCK);
}

MpiFinalizer::~MpiFinalizer() {
  SetLock(folder_, F_UNLCK);
  while (IsLockedByOthers(folder_)) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

}  // namespace weightlift
