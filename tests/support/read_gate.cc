// A library for LD_PRELOAD that holds a load in mid-flight: see read_gate.py.
//
// A large preadv that covers the offset READ_GATE_OFFSET, or any if that is -1, first connects to
// the socket READ_GATE_SOCKET, sends its MPI rank as a byte, and waits for a byte in return: 0 to
// go on, or else an errno to fail with.

#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <string_view>

namespace weightlift {
namespace {

// Smaller reads are of headers and samples.
constexpr off_t kLargeReadBytes = off_t{256} << 10;

int AskTest(std::string_view path) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  path.copy(address.sun_path, sizeof(address.sun_path) - 1);
  const int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const char* rank_text = std::getenv("OMPI_COMM_WORLD_RANK");
  const auto rank = static_cast<char>(rank_text ? std::strtol(rank_text, nullptr, 10) : 0);
  unsigned char answer = 0;
  if (connect(fd, reinterpret_cast<sockaddr*>(&address), sizeof(address)) == 0 &&
      send(fd, &rank, 1, MSG_NOSIGNAL) == 1) {
    while (read(fd, &answer, 1) < 0 && errno == EINTR) {
    }
  }
  close(fd);
  return answer;
}

ssize_t GatedRead(int fd, const iovec* parts, int count, off_t offset) {
  const char* path = std::getenv("READ_GATE_SOCKET");
  const char* gate_text = std::getenv("READ_GATE_OFFSET");
  if (path != nullptr && gate_text != nullptr) {
    const off_t gate = std::strtoll(gate_text, nullptr, 10);
    off_t bytes = 0;
    for (int i = 0; i < count; ++i) bytes += static_cast<off_t>(parts[i].iov_len);
    if (bytes >= kLargeReadBytes && (gate < 0 || (offset <= gate && gate < offset + bytes))) {
      if (const int error = AskTest(path); error != 0) {
        errno = error;
        return -1;
      }
    }
  }
  return syscall(SYS_preadv, fd, parts, count, offset, 0);
}

}  // namespace
}  // namespace weightlift

// NOLINTBEGIN(readability-*): these are the C library's names.
extern "C" ssize_t preadv(int fd, const iovec* parts, int count, off_t offset) {
  return weightlift::GatedRead(fd, parts, count, offset);
}

extern "C" ssize_t preadv64(int fd, const iovec* parts, int count, off64_t offset) {
  return weightlift::GatedRead(fd, parts, count, offset);
}
// NOLINTEND(readability-*)
