// A library for LD_PRELOAD that makes rank 0 hang up on its launcher a second after the others.
//
// The others wait a little too. PMIx 5.0's server sometimes drops a rank from later fences, and
// has not been seen to when the rank pauses between finalising and hanging up.

#include <dlfcn.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <thread>

namespace {

thread_local bool finalising = false;

}  // namespace

// NOLINTBEGIN(readability-*): these are PMIx's and the C library's names.
extern "C" int PMIx_Finalize(const void* directives, size_t count) {
  const auto finalize = reinterpret_cast<decltype(&PMIx_Finalize)>(dlsym(RTLD_NEXT, __func__));
  finalising = true;
  const int result = finalize(directives, count);
  finalising = false;
  return result;
}

extern "C" int shutdown(int socket, int how) {
  if (finalising) {
    const char* rank = std::getenv("PMIX_RANK");
    const bool late = rank != nullptr && std::string_view(rank) == "0";
    if (late) std::fputs("rank 0 is late\n", stderr);
    std::this_thread::sleep_for(std::chrono::milliseconds(late ? 1500 : 500));
  }
  return static_cast<int>(syscall(SYS_shutdown, socket, how));
}
// NOLINTEND(readability-*)
