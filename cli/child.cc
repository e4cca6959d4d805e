#include "cli/child.h"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/machine.h"
#include "base/status.h"
#include "base/text.h"
#include "cli/json_log.h"
#include "cli/signals.h"

namespace weightlift {
namespace {

constexpr std::array kForwarded = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};

std::atomic<pid_t> child = 0;
// One that came while the child was being started.
std::atomic<int> early_signal = 0;
// A sender that signals the whole process group, or -1.
std::atomic<pid_t> launcher = -1;

// Called after either of the two is set, since a handler may run on any thread.
void ForwardEarlySignal() {
  const pid_t pid = child;
  if (const int signal = pid == 0 ? 0 : early_signal.exchange(0); signal != 0) kill(pid, signal);
}

void Forward(int signal, siginfo_t* sender, void* /*context*/) {
  const int saved = errno;
  if (signal == SIGTERM) NoteSignal(signal);  // It is meant for us too, once the command has ended.
  // The child shares our process group, so what the terminal or mpirun sends has reached it. A
  // second copy would cut short a trainer's orderly exit. But a terminal that hangs up tells only
  // the leader of its session.
  const bool reached = sender->si_code == SI_KERNEL ? signal != SIGHUP || getsid(0) != getpid()
                                                    : sender->si_pid == launcher;
  if (const pid_t pid = child; pid == 0) {
    early_signal = signal;
    ForwardEarlySignal();
  } else if (!reached) {
    kill(pid, signal);
  }
  errno = saved;
}

void ForwardSignals() {
  if (!EnvironmentVariable("OMPI_COMM_WORLD_SIZE").empty() && getpgrp() == getpid()) {
    launcher = getppid();
  }
  for (const int signal : kForwarded) {
    struct sigaction action{};
    sigaction(signal, nullptr, &action);
    if (action.sa_handler == SIG_IGN) continue;  // The child inherits that.
    action.sa_sigaction = Forward;
    action.sa_flags = SA_SIGINFO | SA_RESTART;
    sigaction(signal, &action, nullptr);
  }
}

std::vector<char*> Pointers(std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  return pointers;
}

bool IsProgram(const std::string& path) {
  std::error_code missing;
  return std::filesystem::is_regular_file(path, missing) && access(path.c_str(), X_OK) == 0;
}

// The command is left unreaped, so that its id cannot pass to a process that a late signal would
// hit. A container's first process inherits every orphan, and nobody else would reap those.
absl::StatusOr<int> AwaitCommand(pid_t pid) {
  for (siginfo_t ended{};;) {
    if (waitid(getpid() == 1 ? P_ALL : P_PID, pid, &ended, WEXITED | WNOWAIT) != 0) {
      if (errno == EINTR) continue;
      return absl::InternalError(absl::StrCat("cannot wait for the command: ", ErrnoText(errno)));
    }
    if (ended.si_pid == pid) {
      return ended.si_code == CLD_EXITED ? ended.si_status : ExitStatusOfSignal(ended.si_status);
    }
    waitpid(ended.si_pid, nullptr, WNOHANG);
  }
}

}  // namespace

absl::Status CheckProgram(const std::string& program) {
  if (absl::StrContains(program, '/')) {
    if (IsProgram(program)) return absl::OkStatus();
    return absl::NotFoundError(absl::StrCat(Quote(program), " is not an executable file"));
  }
  const std::string path = EnvironmentVariable("PATH");
  for (const std::string_view folder :
       absl::StrSplit(path.empty() ? std::string_view("/bin:/usr/bin") : path, ':')) {
    if (IsProgram(std::filesystem::path(folder) / program)) return absl::OkStatus();
  }
  return absl::NotFoundError(absl::StrCat("the command ", Quote(program), " is not found on PATH"));
}

absl::StatusOr<int> RunChild(const std::vector<std::string>& command,
                             const std::map<std::string, std::string>& variables) {
  std::vector<std::string> arguments = command;
  std::vector<std::string> environment;
  for (char* const* entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    if (!variables.contains(text.substr(0, text.find('=')))) environment.push_back(text);
  }
  for (const auto& [name, value] : variables) environment.push_back(absl::StrCat(name, "=", value));

  ForwardSignals();
  if (CaughtSignal() != 0) return ExitStatusOfSignal(CaughtSignal());
  ReturnStderr();
  // If our parent has left it ignored, the kernel would discard the command's status.
  std::signal(SIGCHLD, SIG_DFL);
  pid_t pid = 0;
  if (const int error = posix_spawnp(&pid, command.front().c_str(), nullptr, nullptr,
                                     Pointers(arguments).data(), Pointers(environment).data());
      error != 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("cannot run ", Quote(command.front()), ": ", ErrnoText(error)));
  }
  child = pid;
  ForwardEarlySignal();
  return AwaitCommand(pid);
}

absl::StatusOr<SocketFolder> SocketFolder::Create() {
  const std::string parent = EnvironmentVariable("TMPDIR");
  std::string path = absl::StrCat(parent.starts_with('/') ? parent : "/tmp", "/weightlift-XXXXXX");
  if (mkdtemp(path.data()) == nullptr) {
    return absl::FailedPreconditionError(absl::StrCat("cannot make a folder for the socket, ", path,
                                                      ": ", ErrnoText(errno), "; set TMPDIR"));
  }
  SocketFolder folder;
  folder.path_ = std::move(path);
  return folder;
}

SocketFolder::~SocketFolder() {
  std::error_code ignored;
  if (!path_.empty()) std::filesystem::remove_all(path_, ignored);
}

std::map<std::string, std::string> WeightsVariables(const SocketFolder& folder,
                                                    const std::string& name, uint64_t version) {
  return {{"WEIGHTLIFT_SOCKET", folder.socket()},
          {"WEIGHTLIFT_NAME", name},
          {"WEIGHTLIFT_VERSION", absl::StrCat(version)}};
}

}  // namespace weightlift
