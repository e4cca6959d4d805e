#include "loader/checkpoint/verify.h"

#include <sys/resource.h>

#include <algorithm>
#include <string_view>

#include "absl/log/check.h"
#include "base/parallel.h"
#include "base/status.h"
#include "loader/checkpoint/header.h"
#include "loader/checkpoint/messages.h"
#include "loader/checkpoint/names.h"
#include "loader/checkpoint/place.h"

namespace weightlift {
namespace {

// Each file takes up to two descriptors, and a sharded save can have thousands. The limit may be
// that of a program that has us as a library, so it is left alone where it will do.
void MakeRoomForFiles(size_t files) {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || 4 * files <= limit.rlim_cur) return;
  limit.rlim_cur = std::min<rlim_t>(limit.rlim_max, limit.rlim_cur + 2 * files);
  setrlimit(RLIMIT_NOFILE, &limit);
}

absl::Status Changed(const File& file, const StoredFile& stored) {
  const std::string_view how = file.size() < stored.size ? " was truncated" : " changed";
  return absl::DataLossError(
      absl::StrCat(Printable(file.path()), file.remote() ? " was replaced" : how,
                   " after its header was read; load it when nothing is writing to it"));
}

// What comes before an identity's last newline names the file, whatever its version.
bool IsVersionOf(const File& file, const StoredFile& stored) {
  const size_t end = file.identity().rfind('\n');
  return end != std::string::npos &&
         stored.identity.starts_with(file.identity().substr(0, end + 1));
}

absl::Status Verify(const File& file, const StoredFile& stored, bool scanned_here) {
  if (HasScannedIdentity(file, stored) && file.size() == stored.size) return absl::OkStatus();
  const bool same_file = IsVersionOf(file, stored);
  // A local file may only have been touched, and is then compared as a copy is.
  if (scanned_here || (same_file && file.remote())) return Changed(file, stored);
  const auto differs = [&](const auto&... how) {
    if (same_file) return Changed(file, stored);
    return absl::FailedPreconditionError(absl::StrCat(
        Printable(file.path()), " differs from the file that the load was planned for: ", how...,
        "; give every host the same version of the checkpoint"));
  };
  if (file.size() != stored.size) {
    return differs("its size is ", file.size(), " bytes, not ", stored.size);
  }
  WL_ASSIGN_OR_RETURN(const uint64_t header_hash, HashHeader(file, stored.header_bytes));
  return header_hash == stored.header_hash ? absl::OkStatus() : differs("it has another header");
}

}  // namespace

absl::StatusOr<std::vector<std::unique_ptr<File>>> OpenVerified(Storage& storage,
                                                                const std::string& checkpoint,
                                                                const Manifest& manifest,
                                                                std::span<const uint32_t> wanted,
                                                                const VerifyOptions& options) {
  const std::vector<StoredFile>& stored = manifest.files();
  std::vector<std::unique_ptr<File>> files(stored.size());
  if (wanted.empty()) return files;
  std::vector<uint32_t> unique(wanted.begin(), wanted.end());
  std::ranges::sort(unique);
  unique.erase(std::ranges::unique(unique).begin(), unique.end());
  CHECK_LT(unique.back(), stored.size());
  MakeRoomForFiles(stored.size());

  const auto lacked = [&](const absl::Status& status) {
    return options.may_lack && absl::IsNotFound(status);
  };
  absl::StatusOr<Place> found = FindPlace(storage, checkpoint);
  if (lacked(found.status())) return files;
  WL_ASSIGN_OR_RETURN(const Place place, std::move(found));
  const bool names_weights = !place.file.empty() && !place.is_index();
  if (names_weights && stored.size() > 1) {
    return absl::FailedPreconditionError(
        absl::StrCat(Printable(checkpoint), " is one file, but the load was planned for ",
                     stored.size(), "; give every host the checkpoint's folder"));
  }
  WL_RETURN_IF_ERROR(ParallelFor(unique.size(), kConcurrentReads, [&](size_t n) -> absl::Status {
    const uint32_t i = unique[n];
    const std::string path = JoinPath(place.folder, names_weights ? place.file : stored[i].name);
    absl::StatusOr<std::unique_ptr<File>> file = OpenWithCure(storage, path);
    if (lacked(file.status())) return absl::OkStatus();
    WL_ASSIGN_OR_RETURN(files[i], std::move(file));
    WL_RETURN_IF_ERROR(Verify(*files[i], stored[i], options.scanned_here));
    if (options.on_progress) options.on_progress();
    return absl::OkStatus();
  }));
  return files;
}

absl::Status CheckVersioned(const File& file) {
  if (!file.remote() || !file.stamp().empty()) return absl::OkStatus();
  return Refusal(Printable(file.path()),
                 " could be replaced in mid-load unnoticed, as its server gives neither a strong "
                 "ETag nor a true Last-Modified; have it send one, download the checkpoint, or "
                 "pass --allow-unversioned (allow_unversioned=True in Python) if the file never "
                 "changes");
}

}  // namespace weightlift
