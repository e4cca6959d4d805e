// A library for LD_PRELOAD that spoils one change to the files in a folder.
//
// WRITE_FAULT is "N WHAT FOLDER", and may be set at any time. Calls that write, sync, rename, link
// or remove there are counted from 0. Before number N the process is killed if WHAT is 0. Otherwise
// that call fails with the errno WHAT, and for ENOSPC so does every later write.

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <string>
#include <string_view>

namespace weightlift {
namespace {

std::atomic<int64_t> changes = 0;

bool Fails(std::string_view path, bool takes_room) {
  const char* setting = std::getenv("WRITE_FAULT");
  if (setting == nullptr) return false;
  char* rest = nullptr;
  const int64_t at = std::strtoll(setting, &rest, 10);
  const int error = static_cast<int>(std::strtol(rest, &rest, 10));
  if (!path.starts_with(rest + 1)) return false;
  const int64_t number = changes++;
  if (number < at || (number > at && (error != ENOSPC || !takes_room))) return false;
  if (error == 0) kill(getpid(), SIGKILL);
  errno = error;
  return true;
}

bool Fails(int fd, bool takes_room) {
  std::array<char, 512> path{};
  const ssize_t size =
      readlink(("/proc/self/fd/" + std::to_string(fd)).c_str(), path.data(), path.size());
  return size > 0 && Fails(std::string_view(path.data(), size), takes_room);
}

}  // namespace
}  // namespace weightlift

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

ssize_t write(int fd, const void* bytes, size_t count) {
  return weightlift::Fails(fd, true) ? -1 : syscall(SYS_write, fd, bytes, count);
}

int fsync(int fd) {
  return weightlift::Fails(fd, false) ? -1 : static_cast<int>(syscall(SYS_fsync, fd));
}

int rename(const char* from, const char* to) noexcept {
  return weightlift::Fails(to, false) ? -1 : static_cast<int>(syscall(SYS_rename, from, to));
}

int link(const char* from, const char* to) noexcept {
  return weightlift::Fails(to, false) ? -1 : linkat(AT_FDCWD, from, AT_FDCWD, to, 0);
}

int unlink(const char* path) noexcept {
  return weightlift::Fails(path, false) ? -1 : unlinkat(AT_FDCWD, path, 0);
}
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
