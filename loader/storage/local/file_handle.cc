#include "loader/storage/local/file_handle.h"

#include <fcntl.h>

#include <cerrno>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"

namespace weightlift {

FileHandle::FileHandle(Descriptor fd, uint64_t file_bytes)
    : buffered_(std::make_shared<const Descriptor>(std::move(fd))), file_bytes_(file_bytes) {
  // We keep our own reads in flight. The kernel's read-ahead would fetch other hosts' ranges.
  posix_fadvise(buffered_->get(), 0, 0, POSIX_FADV_RANDOM);
}

const FileHandle::Direct& FileHandle::direct() const {
  std::call_once(direct_once_, [&] {
    // Through the descriptor, since the path may name another file by now.
    const std::string same_file = absl::StrCat("/proc/self/fd/", fd());
    Descriptor opened(open(same_file.c_str(), O_RDONLY | O_CLOEXEC | O_DIRECT));
    if (opened.valid()) {
      direct_.descriptor = std::make_shared<const Descriptor>(std::move(opened));
    } else {
      direct_.error = errno;
    }
  });
  return direct_;
}

const CacheProbe& FileHandle::probe() const {
  std::call_once(probe_once_, [&] { probe_.emplace(fd(), file_bytes_); });
  return *probe_;
}

}  // namespace weightlift
