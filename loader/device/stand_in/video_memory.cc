#include "loader/device/stand_in/video_memory.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>

namespace weightlift::stand_in {
namespace {

void CopyFlipped(const std::byte* from, std::byte* to, uint64_t bytes) {
  constexpr uint64_t kWord = 0x0101010101010101U * std::to_integer<uint64_t>(VideoMemory::kPoison);
  uint64_t i = 0;
  for (uint64_t word = 0; i + sizeof(word) <= bytes; i += sizeof(word)) {
    std::memcpy(&word, from + i, sizeof(word));
    word ^= kWord;
    std::memcpy(to + i, &word, sizeof(word));
  }
  for (; i < bytes; ++i) to[i] = from[i] ^ VideoMemory::kPoison;
}

[[noreturn]] void Refused() {
  std::perror("stand-in CUDA driver: cannot make device memory");
  std::abort();
}

std::byte* Map(int fd, uint64_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (data == MAP_FAILED) Refused();
  return static_cast<std::byte*>(data);
}

}  // namespace

// The label follows the memory in its file.
std::optional<VideoMemory::Label> VideoMemory::ReadLabel(int fd) {
  struct stat status{};
  if (fstat(fd, &status) != 0) return std::nullopt;
  Label label;
  const off_t end = status.st_size - off_t{sizeof(label)};
  if (end <= 0 || pread(fd, &label, sizeof(label), end) != sizeof(label)) return std::nullopt;
  return std::cmp_equal(label.bytes, end) ? std::optional(label) : std::nullopt;
}

VideoMemory::VideoMemory(CUdevice device, const Label& label, bool shareable)
    : device_(device), bytes_(label.bytes), fd_(memfd_create("stand-in-gpu", MFD_CLOEXEC)) {
  if (fd_ < 0 || pwrite(fd_, &label, sizeof(label), static_cast<off_t>(bytes_)) < 0) Refused();
  data_ = Map(fd_, bytes_);
  // A load may hold thousands of handles.
  if (!shareable) close(std::exchange(fd_, -1));
}

VideoMemory::VideoMemory(CUdevice device, uint64_t bytes, int fd)
    : device_(device), bytes_(bytes), data_(Map(fd, bytes)) {}

VideoMemory::~VideoMemory() {
  munmap(data_, bytes_);
  if (shareable()) close(fd_);
}

int VideoMemory::Export() const { return dup(fd_); }

void VideoMemory::Write(uint64_t offset, const std::byte* from, uint64_t bytes) {
  CopyFlipped(from, data_ + offset, bytes);
}

void VideoMemory::Read(uint64_t offset, std::byte* into, uint64_t bytes) const {
  CopyFlipped(data_ + offset, into, bytes);
}

void VideoMemory::Evict() const { madvise(data_, bytes_, MADV_DONTNEED); }

}  // namespace weightlift::stand_in
