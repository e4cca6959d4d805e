#include "loader/storage/cloud/program_output.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/status.h"
#include "base/units.h"
#include "loader/checkpoint/messages.h"

namespace weightlift {
namespace {

absl::Status CannotStart(int error) {
  return absl::UnavailableError("it could not be started: " + ErrnoText(error));
}

absl::Status TooSlow() { return absl::UnavailableError("it did not finish in time"); }

absl::StatusOr<pid_t> StartShell(std::string command, const Variables& variables,
                                 Descriptor output) {
  std::vector<std::string> entries;
  for (const auto& [name, value] : variables.all())
    entries.push_back(absl::StrCat(name, "=", value));
  std::vector<char*> environment;
  environment.reserve(entries.size() + 1);
  for (std::string& entry : entries) environment.push_back(entry.data());
  environment.push_back(nullptr);
  std::string shell = "/bin/sh";
  std::string flag = "-c";
  const std::array<char*, 4> words = {shell.data(), flag.data(), command.data(), nullptr};

  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, output.get(), STDOUT_FILENO);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&files, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
  // The calling thread may have blocked the signals that should end it.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t none;
  sigemptyset(&none);
  posix_spawnattr_setsigmask(&attributes, &none);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
  pid_t pid = 0;
  const int error =
      posix_spawn(&pid, shell.c_str(), &files, &attributes, words.data(), environment.data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) return CannotStart(error);
  return pid;
}

// Reads the output until the child has ended, which need not close the pipe: it may leave a daemon
// behind.
absl::StatusOr<std::string> Collect(pid_t pid, int fd, absl::Time deadline, int& status,
                                    bool& ended) {
  std::string output;
  std::array<char, 4096> chunk{};
  pollfd readable = {.fd = fd, .events = POLLIN};
  while (SteadyNow() < deadline) {
    // waitpid fails in a process that ignores SIGCHLD, and then the output alone tells.
    ended = ended || waitpid(pid, &status, WNOHANG) != 0;
    const int ready = poll(&readable, 1, ended ? 0 : 5);
    if (ready == 0 && ended) return output;
    if (ready <= 0) continue;
    const ssize_t got = read(fd, chunk.data(), chunk.size());
    if (got == 0) readable.fd = -1;
    if (got > 0) output.append(chunk.data(), got);
    if (output.size() > kMiB) return Refusal("it printed more than ", FormatBytes(kMiB));
  }
  return TooSlow();
}

}  // namespace

absl::StatusOr<std::string> ProgramOutput(std::string command, const Variables& variables,
                                          absl::Duration timeout) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return CannotStart(errno);
  const Descriptor pipe(ends[0]);
  WL_ASSIGN_OR_RETURN(const pid_t pid,
                      StartShell(std::move(command), variables, Descriptor(ends[1])));
  int status = 0;
  bool ended = false;
  absl::StatusOr<std::string> output =
      Collect(pid, pipe.get(), SteadyNow() + timeout, status, ended);
  if (!ended) {
    kill(pid, SIGKILL);
    while (waitpid(pid, nullptr, 0) < 0 && errno == EINTR) {
    }
  }
  if (!output.ok() || status == 0) return output;
  return Refusal(WIFEXITED(status) ? "it exited with status " : "it was ended by signal ",
                 WIFEXITED(status) ? WEXITSTATUS(status) : WTERMSIG(status),
                 "; run it by itself to see why");
}

}  // namespace weightlift
