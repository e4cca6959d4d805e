#include "loader/base/small_file.h"

#include <fcntl.h>

#include <cerrno>

#include "loader/base/descriptor.h"
#include "loader/base/status.h"
#include "loader/base/text.h"
#include "loader/base/units.h"

namespace weightlift {

absl::StatusOr<std::string> ReadSmallFile(const std::string& path) {
  constexpr size_t kMaxBytes = 16 * kMiB;
  const Descriptor fd(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!fd.valid()) return absl::InvalidArgumentError(ErrnoText(errno));
  std::string text;
  std::string chunk(64 * kKiB, '\0');
  while (text.size() <= kMaxBytes) {
    const ssize_t got = read(fd.get(), chunk.data(), chunk.size());
    if (got == 0) return text;
    if (got < 0) return absl::InvalidArgumentError(ErrnoText(errno));
    text.append(chunk, 0, got);
  }
  return absl::InvalidArgumentError("it is over " + FormatBytes(kMaxBytes));
}

}  // namespace weightlift
