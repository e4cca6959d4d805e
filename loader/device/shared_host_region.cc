#include "loader/device/shared_host_region.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <deque>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "base/units.h"
#include "loader/device/host_memory.h"

namespace weightlift {
namespace {

// Newer than the headers that weightlift is built with.
constexpr int kSealFutureWrite = 0x10;  // Linux 5.1
constexpr int kPopulateWrite = 23;      // Linux 5.14
constexpr int kCollapse = 25;           // Linux 6.1

// Each request to collapse interrupts every core, so it should cover several huge pages.
constexpr uint64_t kSliceBytes = 4 * kHugePageBytes;
constexpr int kCollapseAttempts = 3;

absl::Status Failed(std::string_view doing) {
  const int error = errno;
  const std::string message = absl::StrCat("cannot ", doing, ": ", ErrnoText(error));
  // EFAULT is how madvise reports a page that could not be had.
  const bool ran_out =
      error == ENOMEM || error == ENOSPC || error == EFAULT || error == EMFILE || error == ENFILE;
  return ran_out ? absl::ResourceExhaustedError(message) : absl::InternalError(message);
}

absl::Status MapOver(std::span<std::byte> addresses, const Descriptor& file, int protection,
                     int flags) {
  void* at = mmap(addresses.data(), addresses.size(), protection, flags | MAP_FIXED, file.get(), 0);
  return at == MAP_FAILED ? Failed("map shared memory") : absl::OkStatus();
}

// Past these limits the kernel sends a fatal signal, not an error.
absl::Status CheckRoom(std::span<const uint64_t> buffer_bytes, uint64_t bytes) {
  for (const MemoryPool& pool : HostMemoryPools()) {
    if (bytes <= pool.free_bytes) continue;
    return absl::ResourceExhaustedError(absl::StrCat("cannot allocate ", FormatBytes(bytes), ": ",
                                                     pool.description, " leaves ",
                                                     FormatBytes(pool.free_bytes)));
  }
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && std::ranges::max(buffer_bytes) > limit.rlim_cur) {
    return absl::ResourceExhaustedError(
        absl::StrCat("a buffer of shared memory counts as a file, and ulimit -f allows only ",
                     FormatBytes(limit.rlim_cur)));
  }
  return absl::OkStatus();
}

// One memfd of a region, and its mapping.
struct Buffer {
  Descriptor file;
  std::span<std::byte> memory;

  absl::Status Populate(uint64_t offset, uint64_t bytes) const {
    if (madvise(&memory[offset], bytes, kPopulateWrite) == 0) return absl::OkStatus();
    if (errno == EINVAL) {
      int result = 0;
      do {
        result = fallocate(file.get(), 0, static_cast<off_t>(offset), static_cast<off_t>(bytes));
      } while (result != 0 && errno == EINTR);
      if (result == 0) return absl::OkStatus();
    }
    return Failed("get pages of shared memory");
  }

  // Shared memory rarely gets huge pages on a fault, but the kernel will make one of any 2 MiB that
  // has a page in it.
  absl::Status MakeHuge(uint64_t offset, uint64_t bytes, Fallbacks& fallbacks) const {
    std::string why = "the buffer size is no multiple of 2 MiB";
    if (reinterpret_cast<uintptr_t>(memory.data()) % kHugePageBytes == 0) {
      for (uint64_t at = offset; at < offset + bytes; at += kHugePageBytes) {
        WL_RETURN_IF_ERROR(Populate(at, kPageBytes));
      }
      int error = EAGAIN;
      for (int attempt = 0; attempt < kCollapseAttempts && error == EAGAIN; ++attempt) {
        if (madvise(&memory[offset], bytes, kCollapse) == 0) return absl::OkStatus();
        // Cleared, or else a later crash would be put down to a lack of memory.
        error = std::exchange(errno, 0);
      }
      why = "MADV_COLLAPSE: " + ErrnoText(error);
    }
    fallbacks.Add(absl::StrCat("huge pages refused (", why, "); sharing 4 KiB pages"));
    return absl::OkStatus();
  }
};

// A part of one buffer that takes its pages at once.
struct Slice {
  const Buffer* buffer = nullptr;
  uint64_t offset = 0;
  uint64_t bytes = 0;
  std::mutex mutex;
  bool resident = false;

  const std::byte* start() const { return &buffer->memory[offset]; }

  absl::Status MakeResident(Fallbacks& fallbacks) {
    const std::scoped_lock lock(mutex);
    if (resident) return absl::OkStatus();
    if (bytes >= kHugePageBytes) {
      WL_RETURN_IF_ERROR(buffer->MakeHuge(offset, RoundDown(bytes, kHugePageBytes), fallbacks));
    }
    WL_RETURN_IF_ERROR(buffer->Populate(offset, bytes));
    resident = true;
    return absl::OkStatus();
  }
};

// A shareable Region of host memory, which takes its pages slice by slice.
class SharedHostRegion final : public Region {
 public:
  SharedHostRegion(std::string name, HostMemory addresses)
      : name_(std::move(name)), addresses_(std::move(addresses)) {}

  Address address() const override { return reinterpret_cast<Address>(addresses_.span().data()); }

  absl::StatusOr<std::vector<SharedBuffer>> Export(Access access) override {
    const std::scoped_lock lock(mutex_);
    if (access == Access::kWrite && read_only_) {
      return absl::FailedPreconditionError(name_ + ": the memory is sealed against writing");
    }
    if (access == Access::kRead) {
      read_only_ = true;
      for (; sealed_ < buffers_.size(); ++sealed_) {
        WL_RETURN_IF_ERROR(Annotate(Seal(buffers_[sealed_]), name_));
      }
    }
    std::vector<SharedBuffer> shared;
    for (const Buffer& buffer : buffers_) {
      Descriptor fd = Duplicate(buffer.file);
      if (!fd.valid()) return Annotate(Failed("export shared memory"), name_);
      shared.push_back({.fd = std::move(fd), .bytes = buffer.memory.size()});
    }
    return shared;
  }

  absl::Status Create(std::span<const uint64_t> buffer_bytes) {
    std::span<std::byte> rest = addresses_.span();
    for (const uint64_t bytes : buffer_bytes) {
      Descriptor file(memfd_create("weightlift", MFD_CLOEXEC | MFD_ALLOW_SEALING));
      // A process that could shrink the memfd could make all others crash on the missing pages.
      if (!file.valid() || ftruncate(file.get(), static_cast<off_t>(bytes)) != 0 ||
          fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0) {
        return Failed("create shared memory");
      }
      WL_RETURN_IF_ERROR(MapOver(rest.first(bytes), file, PROT_READ | PROT_WRITE, MAP_SHARED));
      // Heeded where shmem_enabled is `advise`.
      madvise(rest.data(), bytes, MADV_HUGEPAGE);
      buffers_.push_back({.file = std::move(file), .memory = rest.first(bytes)});
      rest = rest.subspan(bytes);
    }
    for (const Buffer& buffer : buffers_) {
      for (uint64_t offset = 0; offset < buffer.memory.size(); offset += kSliceBytes) {
        slices_.emplace_back(&buffer, offset, std::min(kSliceBytes, buffer.memory.size() - offset));
      }
    }
    return absl::OkStatus();
  }

  absl::Status MakeResident(uint64_t offset, uint64_t bytes, Fallbacks& fallbacks) override {
    if (bytes == 0) return absl::OkStatus();
    const std::byte* first = &addresses_.span()[offset];
    // Backwards, since the thread that fills the bytes before these may be at the first slice.
    auto slice = std::ranges::lower_bound(slices_, first + bytes, {}, &Slice::start);
    do {
      WL_RETURN_IF_ERROR(Annotate((--slice)->MakeResident(fallbacks), name_));
    } while (slice->start() > first);
    return absl::OkStatus();
  }

 private:
  absl::Status Seal(const Buffer& buffer) {
    // F_SEAL_FUTURE_WRITE leaves existing mappings alone, so no page table is touched.
    if (fcntl(buffer.file.get(), F_ADD_SEALS, kSealFutureWrite | F_SEAL_SEAL) == 0) {
      return absl::OkStatus();
    }
    if (errno == EINVAL) {
      // The older F_SEAL_WRITE tolerates no shared mapping. A private one shows the same pages.
      old_seal_ = true;
      WL_RETURN_IF_ERROR(MapOver(buffer.memory, buffer.file, PROT_READ, MAP_PRIVATE));
      if (fcntl(buffer.file.get(), F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_SEAL) == 0) {
        return absl::OkStatus();
      }
    }
    return Failed("seal shared memory against writing");
  }

  Descriptor Duplicate(const Descriptor& file) const {
    if (!old_seal_) return Descriptor(fcntl(file.get(), F_DUPFD_CLOEXEC, 0));
    // Under the older seal, only a read-only descriptor can be mapped as shared.
    const std::string path = absl::StrCat("/proc/self/fd/", file.get());
    return Descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  }

  std::string name_;
  HostMemory addresses_;
  std::vector<Buffer> buffers_;
  std::deque<Slice> slices_;

  std::mutex mutex_;
  bool read_only_ = false;
  // How many buffers, from the first, are sealed against writing.
  size_t sealed_ = 0;
  bool old_seal_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Region>> NewSharedHostRegion(std::string name,
                                                            std::span<const uint64_t> buffer_bytes,
                                                            uint64_t bytes) {
  WL_RETURN_IF_ERROR(CheckRoom(buffer_bytes, bytes));
  WL_ASSIGN_OR_RETURN(HostMemory addresses, HostMemory::Reserve(bytes));
  auto region = std::make_unique<SharedHostRegion>(std::move(name), std::move(addresses));
  WL_RETURN_IF_ERROR(region->Create(buffer_bytes));
  return region;
}

absl::Status MapSharedBuffers(std::span<std::byte> addresses,
                              std::span<const uint64_t> buffer_bytes, Access access,
                              NextDescriptor next) {
  const int protection = access == Access::kWrite ? PROT_READ | PROT_WRITE : PROT_READ;
  for (const uint64_t bytes : buffer_bytes) {
    WL_ASSIGN_OR_RETURN(const Descriptor file, next());
    // Else a page could be missing, now or later, and touching it would crash this process.
    const int seals = fcntl(file.get(), F_GET_SEALS);
    struct stat status{};
    if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(file.get(), &status) != 0 ||
        std::cmp_not_equal(status.st_size, bytes)) {
      return absl::InternalError(
          absl::StrCat("a descriptor is not sealed shared memory of ", FormatBytes(bytes)));
    }
    WL_RETURN_IF_ERROR(MapOver(addresses.first(bytes), file, protection, MAP_SHARED));
    addresses = addresses.subspan(bytes);
  }
  return absl::OkStatus();
}

}  // namespace weightlift
