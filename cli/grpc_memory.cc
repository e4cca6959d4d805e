// gRPC's allocator, in place of its own, which aborts without a word when memory runs out.
#include <grpc/support/alloc.h>

#include <cstdlib>

#include "cli/console.h"

namespace {

void* OrExit(void* memory) {
  if (memory != nullptr) return memory;
  weightlift::SayOutOfMemory();
  std::_Exit(1);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
void* gpr_malloc(size_t size) { return size == 0 ? nullptr : OrExit(std::malloc(size)); }
void* gpr_zalloc(size_t size) { return size == 0 ? nullptr : OrExit(std::calloc(size, 1)); }
void* gpr_realloc(void* p, size_t size) {
  return size == 0 && p == nullptr ? nullptr : OrExit(std::realloc(p, size));
}
// NOLINTEND(readability-identifier-naming)
