#include "loader/checkpoint/verify.h"

#include <algorithm>
#include <string_view>

#include "absl/log/check.h"
#include "loader/base/parallel.h"
#include "loader/base/status.h"
#include "loader/checkpoint/header.h"
#include "loader/checkpoint/messages.h"
#include "loader/checkpoint/names.h"
#include "loader/checkpoint/place.h"
#include "loader/checkpoint/sample.h"

namespace weightlift {
namespace {

absl::Status Differs(const File& file, std::string_view how) {
  return absl::FailedPreconditionError(absl::StrCat(
      Printable(file.path()), " differs from the file that the load was planned for: ", how,
      "; give every host the same version of the checkpoint"));
}

absl::Status Verify(const File& file, const StoredFile& stored, std::span<const ByteRange> pieces,
                    size_t files, const std::function<void()>& on_progress) {
  if (!stored.identity.empty() && file.identity() == stored.identity) return absl::OkStatus();
  if (file.size() != stored.size) {
    return Differs(file, absl::StrCat("its size is ", file.size(), " bytes, not ", stored.size));
  }
  WL_ASSIGN_OR_RETURN(const uint64_t header_hash, HashHeader(file, stored.header_bytes));
  if (header_hash != stored.header_hash) return Differs(file, "it has another header");
  if (!stored.sample_hash) return absl::OkStatus();
  WL_ASSIGN_OR_RETURN(const uint64_t sample_hash, HashSample(file, pieces, files, on_progress));
  if (sample_hash != *stored.sample_hash) {
    return Differs(file, "it has the same header but other content, as another fine-tune would");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<std::unique_ptr<File>>> OpenVerified(
    Storage& storage, const std::string& checkpoint, const Manifest& manifest,
    std::span<const uint32_t> wanted, const std::function<void()>& on_progress) {
  const std::vector<StoredFile>& stored = manifest.files();
  std::vector<std::unique_ptr<File>> files(stored.size());
  if (wanted.empty()) return files;
  std::vector<uint32_t> unique(wanted.begin(), wanted.end());
  std::ranges::sort(unique);
  unique.erase(std::ranges::unique(unique).begin(), unique.end());
  CHECK_LT(unique.back(), stored.size());

  WL_ASSIGN_OR_RETURN(const Place place, FindPlace(storage, checkpoint));
  const bool names_weights = !place.file.empty() && !place.is_index();
  if (names_weights && stored.size() > 1) {
    return absl::FailedPreconditionError(
        absl::StrCat(Printable(checkpoint), " is one file, but the load was planned for ",
                     stored.size(), "; give every host the checkpoint's folder"));
  }
  const auto pieces = PiecesByFile(manifest.tensors(), stored.size());
  WL_RETURN_IF_ERROR(ParallelFor(unique.size(), kConcurrentReads, [&](size_t n) -> absl::Status {
    const uint32_t i = unique[n];
    const std::string path = JoinPath(place.folder, names_weights ? place.file : stored[i].name);
    WL_ASSIGN_OR_RETURN(files[i], OpenWithCure(storage, path));
    WL_RETURN_IF_ERROR(Verify(*files[i], stored[i], pieces[i], unique.size(), on_progress));
    if (on_progress) on_progress();
    return absl::OkStatus();
  }));
  return files;
}

}  // namespace weightlift
