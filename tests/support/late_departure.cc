// A library for LD_PRELOAD that makes rank 0 hang up on its launcher a second after the others.

#include <dlfcn.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <thread>

// NOLINTNEXTLINE(readability-identifier-naming): this is PMIx's name.
extern "C" int PMIx_Finalize(const void* directives, size_t count) {
  if (const char* rank = std::getenv("PMIX_RANK");
      rank != nullptr && std::string_view(rank) == "0") {
    std::fputs("rank 0 is late\n", stderr);
    std::this_thread::sleep_for(std::chrono::seconds(1));
  }
  const auto finalize = reinterpret_cast<decltype(&PMIx_Finalize)>(dlsym(RTLD_NEXT, __func__));
  return finalize(directives, count);
}
