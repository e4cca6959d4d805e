#include "loader/checkpoint/scan.h"

#include <span>
#include <utility>

#include "loader/base/parallel.h"
#include "loader/base/status.h"
#include "loader/checkpoint/assembly.h"
#include "loader/checkpoint/header.h"
#include "loader/checkpoint/messages.h"
#include "loader/checkpoint/names.h"
#include "loader/checkpoint/place.h"
#include "loader/checkpoint/sample.h"
#include "loader/checkpoint/selection.h"

namespace weightlift {
namespace {

absl::Status ScanFile(Storage& storage, const std::string& folder, const ScanOptions& options,
                      StoredFile& stored, Header& header) {
  WL_ASSIGN_OR_RETURN(const auto file, OpenWithCure(storage, JoinPath(folder, stored.name)));
  WL_ASSIGN_OR_RETURN(header, ReadHeader(*file));
  if (options.on_progress) options.on_progress();
  if (header.trailing_bytes > 0 && !options.allow_trailing_bytes) {
    return Refusal(Printable(file->path()), " has ", Count(header.trailing_bytes, "byte"),
                   " after its last tensor, which a badly resumed download can cause; download it "
                   "again, or pass --allow-trailing-bytes if its writer appends them");
  }
  stored.size = file->size();
  stored.header_bytes = header.bytes;
  stored.identity = file->identity();
  stored.header_hash = header.hash;
  return absl::OkStatus();
}

void WarnOfHeaders(const Selection& selection, std::span<const Header> headers,
                   std::vector<std::string>& warnings) {
  std::vector<std::string> files;
  std::vector<std::string> names;
  for (size_t i = 0; i < headers.size(); ++i) {
    if (headers[i].redeclared.empty()) continue;
    files.push_back(selection.files[i]);
    names.insert(names.end(), headers[i].redeclared.begin(), headers[i].redeclared.end());
  }
  if (files.empty()) return;
  warnings.push_back(
      absl::StrCat(Printable(selection.folder), ": the header of ", QuoteSome(files),
                   " has duplicate keys, of which the last counts: ", QuoteSome(names)));
}

// Files are opened anew, since thousands may not be open at once.
absl::Status SampleFiles(Storage& storage, const std::string& folder, const ScanOptions& options,
                         std::span<const StoredTensor> tensors, std::span<StoredFile> files) {
  const auto pieces = PiecesByFile(tensors, files.size());
  return ParallelFor(files.size(), kConcurrentReads, [&](size_t i) -> absl::Status {
    WL_ASSIGN_OR_RETURN(const auto file, OpenWithCure(storage, JoinPath(folder, files[i].name)));
    WL_ASSIGN_OR_RETURN(files[i].sample_hash,
                        HashSample(*file, pieces[i], files.size(), options.on_progress));
    return absl::OkStatus();
  });
}

}  // namespace

absl::StatusOr<Scan> ScanCheckpoint(Storage& storage, const std::string& checkpoint,
                                    const ScanOptions& options) {
  WL_ASSIGN_OR_RETURN(Selection selection, SelectFiles(storage, checkpoint, options.variant));
  std::vector<std::string> warnings = std::move(selection.warnings);
  std::vector<StoredFile> files(selection.files.size());
  std::vector<Header> headers(files.size());
  WL_RETURN_IF_ERROR(ParallelFor(files.size(), kConcurrentReads, [&](size_t i) {
    files[i].name = selection.files[i];
    return ScanFile(storage, selection.folder, options, files[i], headers[i]);
  }));
  WarnOfHeaders(selection, headers, warnings);
  WL_ASSIGN_OR_RETURN(std::vector<StoredTensor> tensors,
                      AssembleTensors(selection, files, std::move(headers), warnings));
  if (tensors.empty()) warnings.push_back(Printable(checkpoint) + " holds no tensors");
  if (options.sample) {
    WL_RETURN_IF_ERROR(SampleFiles(storage, selection.folder, options, tensors, files));
  }
  absl::StatusOr<Manifest> manifest = Manifest::Create(std::move(files), std::move(tensors));
  if (!manifest.ok()) return Annotate(manifest.status(), Printable(checkpoint));
  return Scan{*std::move(manifest), std::move(warnings)};
}

}  // namespace weightlift
