// gRPC aborts or crashes where malloc fails, without a word. So here a failed malloc ends the
// process with a message. A failed `new` still throws, which a worker can survive.
#include <cstdlib>
#include <new>

#include "cli/console.h"

// The sanitizers bring their own allocator.
#if !defined(__has_feature) || \
    !(__has_feature(address_sanitizer) || __has_feature(thread_sanitizer))

// NOLINTBEGIN(readability-identifier-naming, bugprone-reserved-identifier, cert-dcl*,
// misc-new-delete-overloads, readability-inconsistent-declaration-parameter-name)
extern "C" {
void* __libc_malloc(size_t size);
void* __libc_calloc(size_t count, size_t size);
void* __libc_realloc(void* old, size_t size);
}

namespace {

void* OrExit(void* memory, bool may_be_null) {
  if (memory != nullptr || may_be_null) return memory;
  weightlift::SayOutOfMemory();
  std::_Exit(1);
}

}  // namespace

void* malloc(size_t size) noexcept { return OrExit(__libc_malloc(size), false); }
void* calloc(size_t count, size_t size) noexcept {
  return OrExit(__libc_calloc(count, size), false);
}
void* realloc(void* old, size_t size) noexcept {
  return OrExit(__libc_realloc(old, size), size == 0);
}

void* operator new(size_t size) {
  void* const memory = __libc_malloc(size);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
// NOLINTEND(readability-identifier-naming, bugprone-reserved-identifier, cert-dcl*,
// misc-new-delete-overloads, readability-inconsistent-declaration-parameter-name)

#endif
