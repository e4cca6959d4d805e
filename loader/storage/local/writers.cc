#include "loader/storage/local/writers.h"

#include <fcntl.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"

namespace weightlift {
namespace {

// Longer than the pauses of a program that rewrites a file call by call.
constexpr absl::Duration kQuietTime = absl::Milliseconds(200);

}  // namespace

Writers WritersOf(int fd, Medium medium) {
  // On a network file system, a lease is also refused for want of the server's delegation.
  if (medium == Medium::kNetwork) return Writers::kUnknown;
  // The kernel grants a read lease only if there is no writer. One that comes while we hold it
  // brings us a signal: by default SIGIO, which is fatal, whereas SIGURG is ignored.
  if (fcntl(fd, F_SETSIG, SIGURG) != 0) return Writers::kUnknown;
  if (fcntl(fd, F_SETLEASE, F_RDLCK) != 0) {
    return errno == EAGAIN ? Writers::kSome : Writers::kUnknown;
  }
  fcntl(fd, F_SETLEASE, F_UNLCK);  // At once, since a writer's open waits for it.
  return Writers::kNone;
}

bool IsMappedForWriting(int fd, const struct stat& file) {
  const std::string inode = absl::StrCat(file.st_ino);
  const std::string device = absl::StrFormat("%02x:%02x", major(file.st_dev), minor(file.st_dev));
  std::error_code error;
  const std::string path = std::filesystem::read_symlink(absl::StrCat("/proc/self/fd/", fd), error);
  for (std::filesystem::directory_iterator process("/proc", error), end; !error && process != end;
       process.increment(error)) {
    if (!absl::ascii_isdigit(process->path().filename().native()[0])) continue;
    std::ifstream maps(process->path() / "maps");
    for (std::string line; std::getline(maps, line);) {
      if (!absl::StrContains(line, inode)) continue;
      // Addresses, rights, offset, device, inode and path.
      const std::vector<std::string_view> fields = absl::StrSplit(line, absl::MaxSplits(' ', 5));
      if (fields.size() < 6 || fields[4] != inode) continue;
      if (!absl::StrContains(fields[1], 'w') || !fields[1].ends_with('s')) continue;
      // Btrfs and overlays show another device here than to stat.
      if (fields[3] == device || absl::StripLeadingAsciiWhitespace(fields[5]) == path) return true;
    }
  }
  return false;
}

void AwaitWriters(int fd, const struct stat& file, Medium medium, Writers writers) {
  if (writers == Writers::kNone) return;
  // This takes the inode's lock, which a write holds throughout. Reads do not take it.
  if (medium == Medium::kDisk || medium == Medium::kMemory) lseek(fd, 0, SEEK_DATA);
  // Pages that are written back become clean. The second way costs nothing if all are, but does not
  // reach through an overlay.
  if (writers == Writers::kSome || IsOnOverlay(fd)) {
    fdatasync(fd);
  } else {
    sync_file_range(
        fd, 0, 0, SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER);
  }
  const absl::Duration age = absl::Now() - absl::TimeFromTimespec(file.st_ctim);
  if (absl::AbsDuration(age) < kQuietTime) absl::SleepFor(kQuietTime - age);
}

}  // namespace weightlift
