#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>

namespace weightlift::stand_in {

// What cuMemCreate makes: a memfd, which takes real memory only where it is written.
class VideoMemory {
 public:
  // What is read where nothing was written.
  static constexpr std::byte kPoison{0xA5};

  // Aborts if the host refuses.
  VideoMemory(CUdevice device, uint64_t bytes);
  VideoMemory(const VideoMemory&) = delete;
  VideoMemory& operator=(const VideoMemory&) = delete;
  ~VideoMemory();

  CUdevice device() const { return device_; }
  uint64_t bytes() const { return bytes_; }

  void Write(uint64_t offset, const std::byte* from, uint64_t bytes);
  void Read(uint64_t offset, std::byte* into, uint64_t bytes) const;

  // Keeps the contents out of the process's resident set, as a GPU's are. Call it after a copy.
  void Evict() const;

 private:
  CUdevice device_;
  uint64_t bytes_;
  // Stored XORed with the poison, so that untouched pages need no filling.
  std::byte* data_ = nullptr;
};

}  // namespace weightlift::stand_in
