#include "loader/device/host_memory.h"

#include <sys/mman.h>
#include <sys/prctl.h>

#include <cerrno>
#include <limits>
#include <optional>
#include <string>
#include <utility>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "base/units.h"
#include "loader/device/host_limits.h"

namespace weightlift {
namespace {

absl::Status Refused(uint64_t bytes, int error) {
  return absl::ResourceExhaustedError(
      absl::StrCat("cannot allocate ", FormatBytes(bytes), " of host memory: ", ErrnoText(error)));
}

// Asks for huge pages. Returns why they will not come, if they will not.
std::optional<std::string> AskForHugePages(std::span<std::byte> memory) {
  if (madvise(memory.data(), memory.size(), MADV_HUGEPAGE) != 0) {
    return "madvise: " + ErrnoText(errno);
  }
  // The advice is accepted even where it is then ignored. Values above 1 exempt advised memory.
  if (prctl(PR_GET_THP_DISABLE, 0, 0, 0, 0) == 1) return "turned off for this process";
  if (HugePagesAreOff("/")) return "transparent huge pages are set to 'never'";
  return std::nullopt;
}

}  // namespace

absl::StatusOr<HostMemory> HostMemory::Map(uint64_t bytes, int protection) {
  CHECK_GT(bytes, 0U);
  if (bytes > std::numeric_limits<int64_t>::max()) return Refused(bytes, ENOMEM);

  // mmap aligns only to small pages, so take a huge page too much and trim both ends.
  const uint64_t kept = RoundUp(bytes, kPageBytes);
  void* mapping =
      mmap(nullptr, kept + kHugePageBytes, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return Refused(bytes, errno);
  const auto address = reinterpret_cast<uintptr_t>(mapping);
  const uint64_t head = RoundUp(address, kHugePageBytes) - address;
  std::byte* start = static_cast<std::byte*>(mapping) + head;
  if (head > 0) munmap(mapping, head);
  munmap(start + kept, kHugePageBytes - head);
  return HostMemory({start, bytes});
}

absl::StatusOr<HostMemory> HostMemory::Reserve(uint64_t bytes) { return Map(bytes, PROT_NONE); }

absl::StatusOr<HostMemory> HostMemory::Allocate(uint64_t bytes, Fallbacks& fallbacks) {
  WL_ASSIGN_OR_RETURN(HostMemory memory, Map(bytes, PROT_READ | PROT_WRITE));
  if (const auto why = AskForHugePages(memory.span())) {
    fallbacks.Add(absl::StrCat("huge pages refused (", *why, "); using 4 KiB pages"));
  }
  return memory;
}

HostMemory::HostMemory(HostMemory&& other) noexcept : span_(std::exchange(other.span_, {})) {}

HostMemory& HostMemory::operator=(HostMemory&& other) noexcept {
  std::swap(span_, other.span_);
  return *this;
}

HostMemory::~HostMemory() {
  if (!span_.empty()) munmap(span_.data(), span_.size());
}

std::vector<MemoryPool> HostMemoryPools() { return ReadMemoryPools("/"); }

}  // namespace weightlift
