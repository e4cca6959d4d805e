#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <optional>

namespace weightlift::stand_in {

// One allocation of cuMemCreate: a memfd, which takes real memory only where it is written.
class VideoMemory {
 public:
  // What is read where nothing was written.
  static constexpr std::byte kPoison{0xA5};

  // The GPU and size of an allocation, stored in its memfd for importers.
  struct Label {
    CUuuid uuid{};
    uint64_t bytes = 0;
  };

  // Nothing if `fd` did not come from Export.
  static std::optional<Label> ReadLabel(int fd);

  // New memory. These two abort if the host refuses.
  VideoMemory(CUdevice device, const Label& label, bool shareable);
  // The memory behind an exported descriptor, which stays the caller's.
  VideoMemory(CUdevice device, uint64_t bytes, int fd);
  VideoMemory(const VideoMemory&) = delete;
  VideoMemory& operator=(const VideoMemory&) = delete;
  ~VideoMemory();

  CUdevice device() const { return device_; }
  uint64_t bytes() const { return bytes_; }

  bool shareable() const { return fd_ >= 0; }

  // A new descriptor of shareable memory, or -1. Nothing promises that it is closed on exec, so it
  // is not.
  int Export() const;

  void Write(uint64_t offset, const std::byte* from, uint64_t bytes);
  void Read(uint64_t offset, std::byte* into, uint64_t bytes) const;

  // Keeps the contents out of the process's resident set, as a GPU's are. Call it after a copy.
  void Evict() const;

 private:
  CUdevice device_;
  uint64_t bytes_;
  int fd_ = -1;
  // Stored XORed with the poison, so that untouched pages need no filling.
  std::byte* data_ = nullptr;
};

}  // namespace weightlift::stand_in
