#include "base/fork_lock.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <thread>

namespace weightlift {
namespace {

// Atomics and polling, since a mutex or a condition variable would itself be inherited in mid-use.
// All are ready before any constructor runs.
constinit std::atomic<int> holding_threads = 0;
constinit std::atomic<int> pending_forks = 0;
constinit std::atomic<bool> overrun = false;
constinit thread_local int own_holds = 0;
constinit thread_local bool gave_up = false;

constexpr std::chrono::microseconds kNap(100);
// A holder may be waiting for the thread that forks, as a library that registers a fork handler
// does under glibc before 2.36.
constexpr std::chrono::seconds kLongestWait(10);

void BeforeFork() {
  ++pending_forks;
  // The extra hold lets this thread through, should another fork handler take a ForkLock.
  const int own = own_holds++ > 0 ? 1 : 0;
  const auto deadline = std::chrono::steady_clock::now() + kLongestWait;
  gave_up = false;
  while (holding_threads > own && !gave_up) {
    std::this_thread::sleep_for(kNap);
    gave_up = std::chrono::steady_clock::now() > deadline;
  }
}

void AfterForkInParent() {
  --own_holds;
  --pending_forks;
}

void AfterForkInChild() {
  holding_threads = --own_holds > 0 ? 1 : 0;
  pending_forks = 0;
  if (gave_up) overrun = true;
}

// Registered ahead of our other fork handlers, so that BeforeFork runs after theirs: they may wait
// for a thread that still needs a ForkLock.
[[gnu::constructor(101)]] void WatchForks() {
  pthread_atfork(BeforeFork, AfterForkInParent, AfterForkInChild);
}

}  // namespace

void ForkLock::Acquire() {
  if (own_holds++ > 0) return;
  for (++holding_threads; pending_forks > 0; ++holding_threads) {
    --holding_threads;
    while (pending_forks > 0) std::this_thread::sleep_for(kNap);
  }
}

void ForkLock::Release() {
  if (--own_holds == 0) --holding_threads;
}

bool ForkLock::WasOverrun() { return overrun; }

}  // namespace weightlift
