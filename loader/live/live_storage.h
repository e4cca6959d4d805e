// The live tensors of a group's hosts as a checkpoint, with a file for each host.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "loader/checkpoint/manifest.h"
#include "loader/device/host_memory.h"
#include "loader/live/live_view.h"
#include "loader/storage/storage.h"

namespace weightlift {

// The path of that checkpoint.
inline constexpr std::string_view kLivePath = "the live tensors";

// The manifest's entry for a host's file.
StoredFile LiveFileOf(uint32_t host, uint64_t bytes);

// RESOURCE_EXHAUSTED, which names `what`, unless `used_bytes` of it can be written to.
absl::StatusOr<HostMemory> HostMemoryFor(std::string_view what, uint64_t bytes,
                                         uint64_t used_bytes);

// A Storage that has one host's file: its views end to end. They must not change while it is read.
class LiveStorage final : public Storage {
 public:
  explicit LiveStorage(uint32_t host) : host_(host) {}

  // Returns the view's offset in the file. These two are not for while a file is open.
  uint64_t Add(LiveView view);
  // Copies the views at these offsets into memory of its own, and forgets all of the caller's.
  absl::Status Snapshot(std::span<const uint64_t> offsets);

  uint64_t bytes() const { return bytes_; }
  // What lies between views, or is forgotten, reads as zeros.
  absl::Status Read(uint64_t offset, std::span<std::byte> into) const;

  absl::StatusOr<EntryKind> Stat(const std::string& path) override;
  absl::StatusOr<std::vector<std::string>> List(const std::string& folder) override;
  absl::StatusOr<std::unique_ptr<File>> Open(const std::string& path) override;
  std::unique_ptr<ReadQueue> NewQueue(int depth, Fallbacks& fallbacks) override;

 private:
  const uint32_t host_;
  std::map<uint64_t, LiveView> views_;  // By offset.
  uint64_t bytes_ = 0;
  std::optional<HostMemory> snapshot_;
};

}  // namespace weightlift
