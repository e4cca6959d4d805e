// Makes a fork wait for every function-local static that is being initialised, ours or a library's.
// A child would otherwise wait for ever for a thread that it does not have.
//
// The compiler brackets each such initialiser with these functions of the Itanium C++ ABI. The
// extension exports them, and so stands in for libstdc++'s in the libraries that it brings. No one
// else's are affected, since tools/bundle.py renames them with the rest of libstdc++.
#include <cxxabi.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>

#include "base/fork_lock.h"

namespace {

using Guard = __cxxabiv1::__guard;

// The ABI fixes only the first byte, which the compiler's own code tests.
constexpr Guard kUninitialised = 0;
constexpr Guard kInitialised = 1;
constexpr Guard kInitialising = 1 << 8;

void EndInitialiser(Guard& guard, Guard state) {
  std::atomic_ref(guard).store(state);
  weightlift::ForkLock::Release();
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
namespace __cxxabiv1 {

// 1 if the caller is to run the initialiser, and then to call one of the other two.
extern "C" int __cxa_guard_acquire(Guard* guard) {
  weightlift::ForkLock::Acquire();
  for (Guard state = kUninitialised; state != kInitialised;) {
    state = kUninitialised;
    if (std::atomic_ref(*guard).compare_exchange_strong(state, kInitialising)) return 1;
    if (state == kInitialising) std::this_thread::sleep_for(std::chrono::microseconds(20));
  }
  weightlift::ForkLock::Release();
  return 0;
}

extern "C" void __cxa_guard_release(Guard* guard) noexcept { EndInitialiser(*guard, kInitialised); }

extern "C" void __cxa_guard_abort(Guard* guard) noexcept { EndInitialiser(*guard, kUninitialised); }

}  // namespace __cxxabiv1
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
