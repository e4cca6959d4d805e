#pragma once

#include <array>
#include <cstddef>
#include <future>
#include <memory>
#include <optional>
#include <span>

#include "absl/status/statusor.h"
#include "loader/cache/hasher.h"
#include "loader/device/host_memory.h"
#include "loader/storage/writable_folder.h"
#include "weightlift/internal/save.pb.h"

namespace weightlift {

// Writes one rank's files of a save, and hashes them. It has two windows, so that one is written
// while the other is filled. For one thread at a time. Destruction waits for the write.
class WindowWriter {
 public:
  // Both outlive it. `folder` may be null if the part has no files.
  WindowWriter(const internal::SavePart& part, WritableFolder* folder)
      : part_(part), folder_(folder) {}

  // The memory to fill in that round, once the one before has been started.
  absl::StatusOr<std::byte*> WindowOf(int round);
  // Waits for the round before, and returns its error or starts this one.
  absl::Status Start(int round);
  absl::Status Wait();

  // After Wait: the files that are whole and durable.
  const internal::SaveReport& written() const { return written_; }

 private:
  absl::Status Write(int round);
  absl::Status Append(std::span<const std::byte> bytes);

  const internal::SavePart& part_;
  WritableFolder* const folder_;
  std::array<std::optional<HostMemory>, 2> windows_;
  // These three are of the file that is being written.
  std::unique_ptr<FileWriter> file_;
  Hasher hasher_{HashAlgorithm::kCrc64Nvme};
  uint64_t left_ = 0;
  internal::SaveReport written_;
  std::future<absl::Status> writing_;  // Last: it uses all of the above.
};

}  // namespace weightlift
