// Runs a command with kernel features denied, as container runtimes and file systems deny them.
//
// Usage: restrict [io_uring] [direct] [huge_pages] -- COMMAND...

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <string_view>
#include <vector>

namespace weightlift {
namespace {

constexpr uint32_t kIoUringSetup = 425;  // Newer than the C library that we build against.

bool Install(std::vector<sock_filter> filter) {
  const sock_fprog program{static_cast<uint16_t>(filter.size()), filter.data()};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
}

bool DenyIoUring() {
  return Install({
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, kIoUringSetup, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  });
}

bool DenyDirect() {
  return Install({
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_openat, 0, 3),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args[2])),
      BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, O_DIRECT, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EINVAL),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  });
}

bool Deny(std::string_view feature) {
  if (feature == "io_uring") return DenyIoUring();
  if (feature == "direct") return DenyDirect();
  if (feature == "huge_pages") return prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0) == 0;
  errno = EINVAL;
  return false;
}

}  // namespace
}  // namespace weightlift

int main(int argc, char** argv) {
  int i = 1;
  for (; i < argc && std::string_view(argv[i]) != "--"; ++i) {
    if (!weightlift::Deny(argv[i])) {
      std::perror(argv[i]);
      return 125;
    }
  }
  if (i + 1 < argc) execvp(argv[i + 1], argv + i + 1);
  std::perror("restrict: cannot run the command");
  return 127;
}
