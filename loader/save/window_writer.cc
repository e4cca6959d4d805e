#include "loader/save/window_writer.h"

#include <new>
#include <system_error>

#include "base/no_thread.h"
#include "base/status.h"
#include "base/units.h"

namespace weightlift {

absl::StatusOr<std::byte*> WindowWriter::WindowOf(int round) {
  std::optional<HostMemory>& window = windows_[round % 2];
  if (!window.has_value()) {
    Fallbacks unreported;
    WL_ASSIGN_OR_RETURN(window,
                        HostMemory::Allocate(part_.window_bytes() + kPageBytes, unreported));
  }
  return window->span().data();
}

absl::Status WindowWriter::Start(int round) {
  WL_RETURN_IF_ERROR(Wait());
  try {
    writing_ = std::async(std::launch::async, &WindowWriter::Write, this, round);
  } catch (const std::system_error& error) {
    return NoThread(error);
  }
  return absl::OkStatus();
}

absl::Status WindowWriter::Wait() {
  try {
    return writing_.valid() ? writing_.get() : absl::OkStatus();
  } catch (const std::system_error& error) {
    return NoThread(error);
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("the writer is out of memory");
  }
}

absl::Status WindowWriter::Write(int round) {
  for (const internal::SavePart::Extent& extent : part_.rounds(round).extents()) {
    const internal::SavePart::File& file = part_.files(static_cast<int>(extent.file()));
    if (file_ == nullptr) {
      WL_ASSIGN_OR_RETURN(file_, folder_->NewFile(file.name(), file.size()));
      hasher_ = Hasher(HashAlgorithm::kCrc64Nvme);
      left_ = file.size();
      WL_RETURN_IF_ERROR(Append(std::as_bytes(std::span(file.header()))));
    }
    if (extent.bytes() > 0) {
      WL_RETURN_IF_ERROR(
          Append(windows_[round % 2].value().span().subspan(extent.at(), extent.bytes())));
    }
    if (left_ > 0) continue;
    WL_RETURN_IF_ERROR(std::exchange(file_, nullptr)->Finish());
    WL_ASSIGN_OR_RETURN(const PublishedHash hash, hasher_.FinishAsHex());
    internal::SaveReport::File& done = *written_.add_files();
    done.set_bytes(file.size());
    done.set_hash(hash.Text());
  }
  return absl::OkStatus();
}

absl::Status WindowWriter::Append(std::span<const std::byte> bytes) {
  hasher_.Add(bytes);
  left_ -= bytes.size();
  return file_->Append(bytes);
}

}  // namespace weightlift
