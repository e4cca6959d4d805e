#include "base/unix_socket.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <limits>
#include <random>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/status.h"
#include "base/text.h"
#include "base/units.h"

namespace weightlift {
namespace {

constexpr size_t kLengthBytes = 4;

absl::Status Closed() { return absl::UnavailableError("the other end closed the connection"); }
absl::Status TimedOut() { return absl::DeadlineExceededError("the time limit has passed"); }

absl::Status SocketError(int error, std::string_view doing) {
  const std::string message = absl::StrCat(doing, ": ", ErrnoText(error));
  if (error == ETOOMANYREFS) return absl::ResourceExhaustedError(message);
  if (error == EADDRINUSE) return absl::AlreadyExistsError(message);
  if (error == EAGAIN) return Annotate(TimedOut(), doing);
  return {absl::ErrnoToStatusCode(error), message};
}

// One direction of a socket, for the length of one call. It waits by polling, since the kernel
// would start its own time-out again after every byte and every signal.
class Transfer {
 public:
  // `event` is POLLIN or POLLOUT.
  Transfer(int fd, int16_t event) : ready_{.fd = fd, .events = event} {
    timeval limit{};
    socklen_t size = sizeof(limit);
    getsockopt(fd, SOL_SOCKET, event == POLLIN ? SO_RCVTIMEO : SO_SNDTIMEO, &limit, &size);
    if (timerisset(&limit)) deadline_ = SteadyNow() + absl::DurationFromTimeval(limit);
  }

  // Repeats `call`, which must not block, until it moves some bytes. Returns how many.
  absl::StatusOr<size_t> Step(absl::FunctionRef<ssize_t()> call) {
    while (true) {
      const ssize_t moved = call();
      if (moved > 0) return moved;
      if (moved == 0 || errno == EPIPE || errno == ECONNRESET) return Closed();
      if (errno != EAGAIN && errno != EINTR) return SocketError(errno, "cannot use the socket");
      const absl::Duration left = deadline_ - SteadyNow();
      if (left <= absl::ZeroDuration()) return TimedOut();
      const timespec wait = absl::ToTimespec(std::min(left, absl::Hours(1)));
      ppoll(&ready_, 1, &wait, nullptr);
    }
  }

  absl::Status Send(std::span<const char> bytes) {
    while (!bytes.empty()) {
      WL_ASSIGN_OR_RETURN(const size_t sent, Step([&] {
                            return send(ready_.fd, bytes.data(), bytes.size(),
                                        MSG_DONTWAIT | MSG_NOSIGNAL);
                          }));
      bytes = bytes.subspan(sent);
    }
    return absl::OkStatus();
  }

  absl::Status Receive(std::span<char> bytes) {
    while (!bytes.empty()) {
      WL_ASSIGN_OR_RETURN(const size_t received, Step([&] {
                            return recv(ready_.fd, bytes.data(), bytes.size(), MSG_DONTWAIT);
                          }));
      bytes = bytes.subspan(received);
    }
    return absl::OkStatus();
  }

 private:
  pollfd ready_;
  absl::Time deadline_ = absl::InfiniteFuture();
};

// A one-byte socket message, with room for a descriptor in its control data (SCM_RIGHTS).
struct DescriptorMessage {
  char byte = 0;
  iovec data = {.iov_base = &byte, .iov_len = 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message = {.msg_iov = &data,
                    .msg_iovlen = 1,
                    .msg_control = control.data(),
                    .msg_controllen = control.size()};
};

bool FitsAddress(const std::string& path) { return path.size() < sizeof(sockaddr_un::sun_path); }

// Calls bind or connect with a path that fits.
template <typename Call>
int WithAddress(Call call, int fd, const std::string& path) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  std::ranges::copy(path, std::begin(address.sun_path));
  return call(fd, reinterpret_cast<const sockaddr*>(&address), sizeof(address));
}

std::string ShortPathTo(const Descriptor& file) {
  return absl::StrCat("/proc/self/fd/", file.get());
}

absl::StatusOr<Descriptor> NewSocket(const std::string& path) {
  // The kernel would take either for a name in the abstract namespace, which has no permissions.
  if (path.empty() || path.find('\0') != std::string::npos) {
    return absl::InvalidArgumentError(absl::StrCat(Quote(path), " is no path for a socket"));
  }
  Descriptor fd(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!fd.valid()) return SocketError(errno, "cannot make a socket");
  return fd;
}

// Binds under a short name in the same folder, and links that to `path`. Returns an errno, or 0.
int BindLongPath(int fd, const std::filesystem::path& path) {
  const Descriptor folder(
      open(path.has_parent_path() ? path.parent_path().c_str() : ".", O_PATH | O_CLOEXEC));
  if (!folder.valid()) return errno;
  const std::string first = absl::StrCat(ShortPathTo(folder), "/.socket-", std::random_device()());
  if (WithAddress(bind, fd, first) != 0) return errno;
  const int error = link(first.c_str(), path.c_str()) == 0 ? 0 : errno;
  unlink(first.c_str());
  return error;
}

}  // namespace

absl::Status SendMessage(int fd, std::string_view bytes, std::string_view more) {
  const size_t size = bytes.size() + more.size();
  if (size > std::numeric_limits<uint32_t>::max()) {
    return absl::InvalidArgumentError("cannot send a message of " + FormatBytes(size));
  }
  std::array<char, kLengthBytes> length{};
  for (size_t i = 0; i < kLengthBytes; ++i) length[i] = static_cast<char>(size >> (8 * i));
  Transfer transfer(fd, POLLOUT);
  WL_RETURN_IF_ERROR(transfer.Send(length));
  WL_RETURN_IF_ERROR(transfer.Send(bytes));
  return transfer.Send(more);
}

absl::StatusOr<std::string> ReceiveMessage(int fd, size_t max_bytes) {
  Transfer transfer(fd, POLLIN);
  std::array<char, kLengthBytes> length{};
  WL_RETURN_IF_ERROR(transfer.Receive(length));
  size_t size = 0;
  for (size_t i = 0; i < kLengthBytes; ++i) {
    size |= size_t{static_cast<unsigned char>(length[i])} << (8 * i);
  }
  if (size > max_bytes) {
    return absl::InvalidArgumentError(absl::StrCat(
        "a message of ", FormatBytes(size), " is over the limit of ", FormatBytes(max_bytes)));
  }
  // Memory is taken as bytes come, since a peer of another protocol may seem to announce a lot.
  std::string bytes;
  while (bytes.size() < size) {
    const size_t have = bytes.size();
    bytes.resize(std::min(size, std::max(4 * have, kMiB)));
    WL_RETURN_IF_ERROR(transfer.Receive(std::span(bytes).subspan(have)));
  }
  return bytes;
}

absl::Status SendDescriptor(int fd, int descriptor) {
  DescriptorMessage carrier;
  cmsghdr* header = CMSG_FIRSTHDR(&carrier.message);
  header->cmsg_len = CMSG_LEN(sizeof(int));
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(header), &descriptor, sizeof(int));
  return Transfer(fd, POLLOUT)
      .Step([&] { return sendmsg(fd, &carrier.message, MSG_DONTWAIT | MSG_NOSIGNAL); })
      .status();
}

absl::StatusOr<Descriptor> ReceiveDescriptor(int fd) {
  DescriptorMessage carrier;
  const auto receive = [&] {
    return recvmsg(fd, &carrier.message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  };
  WL_RETURN_IF_ERROR(Transfer(fd, POLLIN).Step(receive).status());

  // Padding leaves room for a second descriptor, which must not leak.
  std::vector<Descriptor> received;
  const cmsghdr* header = CMSG_FIRSTHDR(&carrier.message);
  if (header != nullptr && header->cmsg_level == SOL_SOCKET && header->cmsg_type == SCM_RIGHTS) {
    for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= header->cmsg_len; at += sizeof(int)) {
      int descriptor = -1;
      std::memcpy(&descriptor, CMSG_DATA(header) + at, sizeof(int));
      received.emplace_back(descriptor);
    }
  }
  if (received.size() == 1) return std::move(received[0]);
  if (received.empty() && (carrier.message.msg_flags & MSG_CTRUNC) != 0) {
    return absl::ResourceExhaustedError(
        "the kernel withheld a descriptor: too many files are open (see ulimit -n), or a security "
        "policy forbids it");
  }
  return absl::InvalidArgumentError("expected a byte with one descriptor");
}

absl::Status SetSocketTimeout(int fd, absl::Duration limit) {
  // To the kernel, zero means no timeout.
  const timeval value = limit == absl::InfiniteDuration()
                            ? timeval{}
                            : absl::ToTimeval(std::max(limit, absl::Microseconds(1)));
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
    if (setsockopt(fd, SOL_SOCKET, option, &value, sizeof(value)) != 0) {
      return SocketError(errno, "cannot set the socket's time-out");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Descriptor> BindSocket(const std::string& path) {
  WL_ASSIGN_OR_RETURN(Descriptor fd, NewSocket(path));
  // Linux gives the file the socket's mode, so it is never open to others.
  int error = fchmod(fd.get(), S_IRUSR | S_IWUSR) == 0 ? 0 : errno;
  if (error == 0 && !FitsAddress(path)) {
    error = BindLongPath(fd.get(), path);
  } else if (error == 0 && WithAddress(bind, fd.get(), path) != 0) {
    error = errno;
  }
  if (error != 0) return SocketError(error, "cannot create the socket " + Printable(path));
  return fd;
}

absl::StatusOr<Descriptor> ConnectSocket(const std::string& path, absl::Duration limit) {
  WL_ASSIGN_OR_RETURN(Descriptor fd, NewSocket(path));
  const std::string doing = "cannot connect to " + Printable(path);
  Descriptor file;
  if (!FitsAddress(path)) {
    file = Descriptor(open(path.c_str(), O_PATH | O_CLOEXEC));
    if (!file.valid()) return SocketError(errno, doing);
  }
  const std::string address = file.valid() ? ShortPathTo(file) : path;
  const absl::Time deadline = SteadyNow() + limit;
  while (true) {
    WL_RETURN_IF_ERROR(SetSocketTimeout(fd.get(), deadline - SteadyNow()));
    if (WithAddress(connect, fd.get(), address) == 0) break;
    const int error = errno;
    if (error != EINTR) return SocketError(error, doing);
  }
  WL_RETURN_IF_ERROR(SetSocketTimeout(fd.get(), limit));
  return fd;
}

}  // namespace weightlift
