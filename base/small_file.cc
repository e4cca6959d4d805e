#include "base/small_file.h"

#include <fcntl.h>

#include <array>
#include <cerrno>

#include "base/descriptor.h"
#include "base/limits.h"
#include "base/status.h"

namespace weightlift {

absl::StatusOr<std::string> ReadSmallFile(const std::string& path, uint64_t max_bytes) {
  const Descriptor fd(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!fd.valid()) return absl::InvalidArgumentError(ErrnoText(errno));
  std::string text;
  std::array<char, 4 * kKiB> chunk{};
  while (text.size() <= max_bytes) {
    const ssize_t got = read(fd.get(), chunk.data(), chunk.size());
    if (got == 0) return text;
    if (got < 0) return absl::InvalidArgumentError(ErrnoText(errno));
    text.append(chunk.data(), got);
  }
  return CheckLimit("it", text.size(), max_bytes, "bytes");
}

}  // namespace weightlift
