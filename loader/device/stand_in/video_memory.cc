#include "loader/device/stand_in/video_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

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

}  // namespace

VideoMemory::VideoMemory(CUdevice device, uint64_t bytes) : device_(device), bytes_(bytes) {
  const int fd = memfd_create("stand-in-gpu", MFD_CLOEXEC);
  void* data = fd >= 0 && ftruncate(fd, static_cast<off_t>(bytes)) == 0
                   ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)
                   : MAP_FAILED;
  if (data == MAP_FAILED) {
    std::perror("stand-in CUDA driver: cannot make device memory");
    std::abort();
  }
  // A real handle costs no descriptor until it is exported, and a load may hold thousands.
  close(fd);
  data_ = static_cast<std::byte*>(data);
}

VideoMemory::~VideoMemory() { munmap(data_, bytes_); }

void VideoMemory::Write(uint64_t offset, const std::byte* from, uint64_t bytes) {
  CopyFlipped(from, data_ + offset, bytes);
}

void VideoMemory::Read(uint64_t offset, std::byte* into, uint64_t bytes) const {
  CopyFlipped(data_ + offset, into, bytes);
}

void VideoMemory::Evict() const { madvise(data_, bytes_, MADV_DONTNEED); }

}  // namespace weightlift::stand_in
