#include "loader/checkpoint/scan.h"

#include <xxhash.h>

#include <algorithm>
#include <atomic>
#include <span>
#include <utility>

#include "base/limits.h"
#include "base/parallel.h"
#include "base/status.h"
#include "loader/cache/hashes.h"
#include "loader/checkpoint/assembly.h"
#include "loader/checkpoint/header.h"
#include "loader/checkpoint/messages.h"
#include "loader/checkpoint/names.h"
#include "loader/checkpoint/place.h"
#include "loader/checkpoint/selection.h"
#include "loader/checkpoint/verify.h"
#include "loader/storage/cache_tally.h"

namespace weightlift {
namespace {

// What is seen of a file besides its contents.
struct Sighting {
  // The file's real path and its stamp, or nothing.
  std::string version;
  CacheTally cache;
};

// The totals of the headers so far, which end a scan as soon as one is over its limit. Thread-safe.
class HeaderTally {
 public:
  absl::Status Add(const Header& header) {
    const uint64_t pieces = std::ranges::count_if(
        header.entries, [](const Entry& entry) { return entry.origin.has_value(); });
    WL_RETURN_IF_ERROR(
        CheckLimit("it", tensors_ += header.entries.size() - pieces, kMaxTensors, "tensors"));
    WL_RETURN_IF_ERROR(CheckLimit("it", pieces_ += pieces, kMaxPieces, "pieces of tensors"));
    return CheckLimit("it", bytes_ += header.bytes, kMaxAllHeaderBytes, "bytes of headers");
  }

 private:
  std::atomic<uint64_t> tensors_ = 0;
  std::atomic<uint64_t> pieces_ = 0;
  std::atomic<uint64_t> bytes_ = 0;
};

// A file that another program has written anew has no id, and its recorded hash no longer counts.
absl::Status TakeRecordedHash(const SaveRecord& record, const File& file, const Header& header,
                              StoredFile& stored) {
  const auto hash = record.hashes.find(stored.name);
  if (hash == record.hashes.end() || header.save_id.empty()) return absl::OkStatus();
  if (header.save_id != record.id) {
    return Refusal(Printable(file.path()),
                   " is from another save than its index; let the save or the copy finish, or copy "
                   "the checkpoint again");
  }
  stored.recorded_hash = hash->second;
  return absl::OkStatus();
}

absl::Status ScanFile(Storage& storage, const Selection& selection, const ScanOptions& options,
                      StoredFile& stored, Header& header, Sighting& sighting) {
  WL_ASSIGN_OR_RETURN(const auto file,
                      OpenWithCure(storage, JoinPath(selection.folder, stored.name)));
  absl::StatusOr<Header> read = ReadHeader(*file, options.keep_metadata);
  // A file that is being rewritten can look bad in any way.
  if (!read.ok()) WL_RETURN_IF_ERROR(file->CheckUnchanged());
  WL_ASSIGN_OR_RETURN(header, std::move(read));
  if (!options.allow_unversioned) WL_RETURN_IF_ERROR(CheckVersioned(*file));
  if (options.on_progress) options.on_progress();
  if (header.trailing_bytes > 0 && !options.allow_trailing_bytes) {
    return Refusal(Printable(file->path()), " has ", Count(header.trailing_bytes, "byte"),
                   " after its last tensor, which a badly resumed download can cause; download it "
                   "again, or pass --allow-trailing-bytes if its writer appends them");
  }
  if (selection.index.has_value())
    WL_RETURN_IF_ERROR(TakeRecordedHash(selection.index->record, *file, header, stored));
  stored.size = file->size();
  stored.header_bytes = header.bytes;
  stored.identity = file->identity();
  stored.header_hash = header.hash;
  stored.remote = file->remote();
  const PublishedHash hash = HashToCheck(storage, *file, stored.recorded_hash);
  stored.awaits_check = !hash.empty() && !HasPassed(*file, hash);
  if (const auto path = file->RealPath(); path.ok() && !file->stamp().empty()) {
    sighting.version = absl::StrCat(path->size(), ":", *path, file->stamp());
  }
  sighting.cache.Add(*file);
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

absl::Status CheckFileCount(const std::string& checkpoint, size_t found, uint32_t given) {
  if (found == given) return absl::OkStatus();
  return Refusal(Printable(checkpoint), " has ", Count(found, "weight file"), ", but --files says ",
                 given,
                 found < given ? "; finish the download or copy, or correct the number"
                               : "; correct the number, or remove the files of other saves");
}

absl::Status RefuseAsDoubtful(const std::string& checkpoint, size_t files, std::string_view doubt) {
  return Refusal(Printable(checkpoint), " may be missing files: ", doubt,
                 "; to show that it is whole, pass --files N (files=N in Python) with the number "
                 "of weight files that were saved. It has ",
                 files);
}

std::string FingerprintOf(const Manifest& manifest, std::span<const Sighting> sightings) {
  std::string facts;
  for (size_t i = 0; i < sightings.size(); ++i) {
    if (sightings[i].version.empty()) return "";
    absl::StrAppend(&facts, sightings[i].version, ":", manifest.files()[i].header_hash, ";");
  }
  // The headers say what the files hold, but an index may pick among that.
  uint64_t picked = 0;
  for (const StoredTensor& tensor : manifest.tensors()) {
    picked = XXH3_64bits_withSeed(tensor.name.data(), tensor.name.size(), picked);
    for (const Piece& piece : tensor.pieces) {
      picked = XXH3_64bits_withSeed(&piece.file, sizeof(piece.file), picked);
    }
  }
  const XXH128_hash_t hash = XXH3_128bits_withSeed(facts.data(), facts.size(), picked);
  return absl::StrCat(absl::Hex(hash.high64, absl::kZeroPad16),
                      absl::Hex(hash.low64, absl::kZeroPad16));
}

}  // namespace

absl::StatusOr<Scan> ScanCheckpoint(Storage& storage, const std::string& named,
                                    const ScanOptions& options) {
  WL_ASSIGN_OR_RETURN(std::string checkpoint, storage.ResolveVersion(named));
  WL_ASSIGN_OR_RETURN(Selection selection, SelectFiles(storage, checkpoint, options.variant));
  WL_RETURN_IF_ERROR(
      CheckLimit(Printable(checkpoint), selection.files.size(), kMaxWeightFiles, "files"));
  if (options.files) {
    WL_RETURN_IF_ERROR(CheckFileCount(checkpoint, selection.files.size(), *options.files));
  }
  std::vector<std::string> warnings = std::move(selection.warnings);
  std::vector<StoredFile> files(selection.files.size());
  std::vector<Header> headers(files.size());
  std::vector<Sighting> sightings(files.size());
  HeaderTally tally;
  WL_RETURN_IF_ERROR(ParallelFor(files.size(), kConcurrentReads, [&](size_t i) {
    files[i].name = selection.files[i];
    WL_RETURN_IF_ERROR(ScanFile(storage, selection, options, files[i], headers[i], sightings[i]));
    return Annotate(tally.Add(headers[i]), Printable(checkpoint));
  }));
  WarnOfHeaders(selection, headers, warnings);
  std::vector<std::map<std::string, std::string>> metadata;
  if (options.keep_metadata) {
    for (Header& header : headers) metadata.push_back(std::move(header.metadata));
  }
  WL_ASSIGN_OR_RETURN(Assembly assembly,
                      AssembleTensors(selection, files, std::move(headers), warnings));
  if (assembly.tensors.empty()) warnings.push_back(Printable(checkpoint) + " holds no tensors");
  absl::StatusOr<Manifest> manifest =
      Manifest::Create(std::move(files), std::move(assembly.tensors));
  if (!manifest.ok()) return Annotate(manifest.status(), Printable(checkpoint));
  absl::Status doubt;
  if (const std::string& why = assembly.doubt.empty() ? selection.doubt : assembly.doubt;
      !why.empty() && !options.files) {
    doubt = RefuseAsDoubtful(checkpoint, selection.files.size(), why);
  }
  if (!options.accept_doubt) WL_RETURN_IF_ERROR(doubt);
  CacheTally cache;
  for (const Sighting& sighting : sightings) cache.Add(sighting.cache);
  std::string fingerprint = FingerprintOf(*manifest, sightings);
  return Scan{*std::move(manifest),   std::move(warnings),   cache.shared(),   cache.cached(),
              std::move(fingerprint), std::move(checkpoint), std::move(doubt), std::move(metadata)};
}

}  // namespace weightlift
