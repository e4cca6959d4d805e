#include "cli/signals.h"

#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>

namespace weightlift {
namespace {

constexpr std::array kEnding = {SIGINT, SIGTERM, SIGHUP};

std::atomic<int> caught = 0;

Waker& SignalWaker() {
  static auto* const waker = new Waker;
  return *waker;
}

void ExitOnSignal(int signal) { _exit(ExitStatusOfSignal(signal)); }

void OnSignal(int signal) {
  std::signal(signal, getpid() == 1 ? ExitOnSignal : SIG_DFL);
  NoteSignal(signal);
  SignalWaker().Wake();
}

}  // namespace

void HeedSignalsAsFirstProcess() {
  if (getpid() != 1) return;
  for (const int signal : kEnding) {
    struct sigaction action{};
    sigaction(signal, nullptr, &action);
    if (action.sa_handler == SIG_DFL) std::signal(signal, ExitOnSignal);
  }
}

Waker& CatchSignals() {
  Waker& waker = SignalWaker();
  for (const int signal : kEnding) {
    struct sigaction action{};
    sigaction(signal, nullptr, &action);
    if (signal == SIGHUP && action.sa_handler == SIG_IGN) continue;  // Under nohup.
    action.sa_handler = OnSignal;
    action.sa_flags = SA_RESTART;
    sigaction(signal, &action, nullptr);
  }
  return waker;
}

void NoteSignal(int signal) { caught = signal; }

int CaughtSignal() { return caught; }

}  // namespace weightlift
