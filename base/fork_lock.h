// Keeps process-wide locks and half-made singletons out of a forked child, which has none of the
// threads that would finish with them.
#pragma once

namespace weightlift {

// A scoped lock that makes fork() wait while any thread has one. Take it before a lock that the
// whole process shares, and around a library call that takes such a lock. Hold it briefly, and
// never across a read or a request. Any number of threads may have one, and they nest.
class ForkLock {
 public:
  ForkLock() { Acquire(); }
  ~ForkLock() { Release(); }
  ForkLock(const ForkLock&) = delete;
  ForkLock& operator=(const ForkLock&) = delete;

  // Lock and unlock without a scope. Both are called on one thread.
  static void Acquire();
  static void Release();

  // Whether this process comes from a fork that gave up waiting, and so may have inherited a lock.
  static bool WasOverrun();
};

}  // namespace weightlift
