#include "cli/signals.h"

#include <atomic>
#include <csignal>

namespace weightlift {
namespace {

std::atomic<int> caught = 0;

Waker& SignalWaker() {
  static auto* const waker = new Waker;
  return *waker;
}

void OnSignal(int signal) {
  caught = signal;
  SignalWaker().Wake();
}

}  // namespace

Waker& CatchSignals() {
  Waker& waker = SignalWaker();
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction action{};
    sigaction(signal, nullptr, &action);
    if (signal == SIGHUP && action.sa_handler == SIG_IGN) continue;  // Under nohup.
    action.sa_handler = OnSignal;
    action.sa_flags = SA_RESTART | SA_RESETHAND;
    sigaction(signal, &action, nullptr);
  }
  return waker;
}

int CaughtSignal() { return caught; }

}  // namespace weightlift
