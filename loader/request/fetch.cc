#include "loader/request/fetch.h"

#include <algorithm>
#include <array>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/parallel.h"
#include "base/status.h"
#include "base/text.h"
#include "loader/cache/file_pass.h"
#include "loader/cache/hashes.h"
#include "loader/checkpoint/messages.h"
#include "loader/checkpoint/names.h"
#include "loader/checkpoint/place.h"
#include "loader/request/request.h"
#include "loader/storage/address.h"

namespace weightlift {
namespace {

// Each remote file has many requests in flight by itself.
constexpr int kRemoteFilesAtOnce = 4;
constexpr absl::Duration kLockPoll = absl::Milliseconds(50);
// The Hub's files that libraries need beside the weights.
constexpr std::array kCompanionEndings = {".json", ".txt", ".model", ".jinja", ".tiktoken", ".py"};

using FileEntry = v1::FileReport::File;

// A checkpoint's files, and the count of the bytes that have been dealt with.
class FileList {
 public:
  FileList(Storage& storage, const FileProgress& progress)
      : storage_(storage), progress_(progress) {}

  absl::Status Locate(const std::string& resolved) {
    WL_ASSIGN_OR_RETURN(place_, FindPlace(storage_, resolved));
    return absl::OkStatus();
  }

  absl::Status Find(const std::string& checkpoint, const v1::LoadSpec& spec) {
    ScanOptions options = ScanOptionsOf(spec);
    options.accept_doubt = true;  // A load may yet prove it whole.
    WL_ASSIGN_OR_RETURN(const Scan scan, ScanCheckpoint(storage_, checkpoint, options));
    WL_RETURN_IF_ERROR(Locate(scan.checkpoint));
    report_.set_checkpoint(ForProto(scan.checkpoint));
    for (const std::string& warning : scan.warnings) report_.add_warnings(Printable(warning));
    for (const StoredFile& file : scan.manifest.files()) {
      Add(file.name, file.size);
      recorded_hashes_.push_back(file.recorded_hash);
      // Hosts that share a cache may be filling it, which changes what a Hub file is known by.
      if (SchemeOf(checkpoint) != "hf") identities_.push_back(file.identity);
    }
    return absl::OkStatus();
  }

  absl::Status AddCompanions() {
    for (const std::string& name : place_.listing) {
      const std::string path = JoinPath(place_.folder, name);
      const auto ends = [&](std::string_view ending) { return name.ends_with(ending); };
      if (std::ranges::none_of(kCompanionEndings, ends) ||
          storage_.Stat(path).value_or(EntryKind::kFolder) == EntryKind::kFolder) {
        continue;
      }
      WL_ASSIGN_OR_RETURN(const std::unique_ptr<File> file, storage_.Open(path));
      Add(name, file->size());
    }
    return absl::OkStatus();
  }

  // DATA_LOSS if it is not the version that was scanned.
  absl::StatusOr<std::unique_ptr<File>> Open(size_t index) const {
    WL_ASSIGN_OR_RETURN(std::unique_ptr<File> file,
                        storage_.Open(JoinPath(place_.folder, names_[index])));
    if (index >= identities_.size() || file->identity() == identities_[index]) return file;
    return absl::DataLossError(absl::StrCat(
        Printable(file->path()),
        " changed after its header was read; try again when nothing is writing to it"));
  }

  PublishedHash HashOf(size_t index, const File& file) const {
    return HashToCheck(
        storage_, file,
        index < recorded_hashes_.size() ? std::string_view(recorded_hashes_[index]) : "");
  }

  // Negative for what has to be done again.
  void Count(int64_t bytes) {
    const std::scoped_lock lock(mutex_);
    progress_.on_bytes(done_ += bytes, total_);
  }
  void NoteWait(size_t index) {
    const std::scoped_lock lock(mutex_);
    progress_.on_wait(names_[index]);
  }

  Storage& storage() const { return storage_; }
  size_t size() const { return names_.size(); }
  uint64_t total() const { return total_; }
  FileEntry& entry(size_t index) { return *report_.mutable_files(static_cast<int>(index)); }
  v1::FileReport& report() { return report_; }

 private:
  void Add(const std::string& name, uint64_t bytes) {
    names_.push_back(name);
    FileEntry& entry = *report_.add_files();
    entry.set_name(ForProto(name));
    entry.set_bytes(bytes);
    total_ += bytes;
  }

  Storage& storage_;
  const FileProgress& progress_;
  Place place_;
  std::vector<std::string> names_;
  std::vector<std::string> identities_;
  std::vector<std::string> recorded_hashes_;
  v1::FileReport report_;
  uint64_t total_ = 0;
  std::mutex mutex_;
  uint64_t done_ = 0;
};

absl::Status Check(FileList& files, const File& file, const PublishedHash& hash) {
  return CheckWholeFile(files.storage(), file, hash, {},
                        [&](uint64_t bytes) { files.Count(static_cast<int64_t>(bytes)); });
}

absl::StatusOr<std::unique_ptr<CacheWriter>> AwaitLock(FileList& files, size_t index) {
  WL_ASSIGN_OR_RETURN(const std::unique_ptr<File> file, files.Open(index));
  WL_ASSIGN_OR_RETURN(const CachePlace place, files.storage().PlaceInCache(*file));
  if (files.total() > place.limit) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the checkpoint has ", FormatBytes(files.total()), ", and the cache holds ",
                     FormatBytes(place.limit), "; raise WEIGHTLIFT_DOWNLOADS_LIMIT"));
  }
  for (bool told = false;; absl::SleepFor(kLockPoll)) {
    WL_ASSIGN_OR_RETURN(std::unique_ptr<CacheWriter> writer, CacheWriter::TryLock(place));
    if (writer != nullptr) return writer;
    if (!std::exchange(told, true)) files.NoteWait(index);
  }
}

absl::Status FetchFile(FileList& files, size_t index) {
  WL_ASSIGN_OR_RETURN(std::unique_ptr<CacheWriter> writer, AwaitLock(files, index));
  // Again, since whoever had the lock may have fetched it.
  WL_ASSIGN_OR_RETURN(const std::unique_ptr<File> file, files.Open(index));
  const PublishedHash hash = files.HashOf(index, *file);
  FileEntry& entry = files.entry(index);
  entry.set_hash(hash.Text());
  if (file->local_copy() != nullptr) {
    if (HasPassed(*file, hash)) {
      files.Count(static_cast<int64_t>(file->size()));
    } else {
      WL_RETURN_IF_ERROR(Check(files, *file, hash));
    }
    return writer->Link();
  }
  WL_RETURN_IF_ERROR(writer->Start(file->size()));
  FilePass pass(*file, hash, std::move(writer));
  WL_ASSIGN_OR_RETURN(const uint64_t kept, pass.Resume());
  files.Count(static_cast<int64_t>(kept));
  WL_RETURN_IF_ERROR(ReadInOrder(files.storage(), *file, {kept, file->size()}, {},
                                 [&](std::span<const std::byte> bytes) {
                                   pass.Add(bytes);
                                   files.Count(static_cast<int64_t>(bytes.size()));
                                   return pass.cache_error();
                                 }));
  entry.set_fetched_bytes(entry.fetched_bytes() + file->size() - kept);
  const absl::Status verdict = pass.Finish();
  if (verdict.ok()) return pass.cache_error();
  // The fault may lie in the part that was kept, which is now gone.
  return kept == 0 || !absl::IsDataLoss(verdict)
             ? verdict
             : absl::Status(absl::StatusCode::kOutOfRange, verdict.message());
}

absl::Status FetchFiles(FileList& files) {
  return ParallelFor(files.size(), kRemoteFilesAtOnce, [&](size_t index) {
    absl::Status status = FetchFile(files, index);
    if (!absl::IsOutOfRange(status)) return status;
    files.Count(-static_cast<int64_t>(files.entry(index).bytes()));
    return FetchFile(files, index);
  });
}

}  // namespace

absl::Status FetchCompanions(Storage& storage, const std::string& named,
                             const std::string& resolved) {
  if (SchemeOf(resolved) != "hf") return absl::OkStatus();
  const FileProgress untold{[](uint64_t, uint64_t) {}, [](const std::string&) {}};
  FileList files(storage, untold);
  WL_RETURN_IF_ERROR(files.Locate(resolved));
  WL_RETURN_IF_ERROR(files.AddCompanions());
  WL_RETURN_IF_ERROR(FetchFiles(files));
  return storage.NoteFetched(named, resolved, /*replace=*/false);
}

absl::StatusOr<v1::FileReport> FetchCheckpoint(Storage& storage, const std::string& checkpoint,
                                               const v1::LoadSpec& spec,
                                               const FileProgress& progress) {
  FileList files(storage, progress);
  WL_RETURN_IF_ERROR(files.Find(checkpoint, spec));
  if (!IsAddress(checkpoint)) {
    return Refusal(Printable(checkpoint), " is a local path, and only an address can be fetched");
  }
  if (SchemeOf(checkpoint) == "hf") WL_RETURN_IF_ERROR(files.AddCompanions());
  WL_RETURN_IF_ERROR(FetchFiles(files));
  // Last, so that the revision leads to the last whole snapshot until now.
  WL_RETURN_IF_ERROR(
      storage.NoteFetched(checkpoint, files.report().checkpoint(), /*replace=*/true));
  return std::move(files.report());
}

absl::StatusOr<v1::FileReport> VerifyCheckpoint(Storage& storage, const std::string& checkpoint,
                                                const v1::LoadSpec& spec,
                                                const FileProgress& progress) {
  FileList files(storage, progress);
  WL_RETURN_IF_ERROR(files.Find(checkpoint, spec));
  const int threads = IsAddress(checkpoint) ? kRemoteFilesAtOnce : UsableCores();
  WL_RETURN_IF_ERROR(ParallelFor(files.size(), threads, [&](size_t index) -> absl::Status {
    WL_ASSIGN_OR_RETURN(const std::unique_ptr<File> file, files.Open(index));
    const PublishedHash hash = files.HashOf(index, *file);
    FileEntry& entry = files.entry(index);
    entry.set_hash(hash.Text());
    if (hash.empty()) {
      files.Count(static_cast<int64_t>(file->size()));
      return absl::OkStatus();
    }
    if (file->local_copy() == nullptr) entry.set_fetched_bytes(file->size());
    absl::Status verdict = Check(files, *file, hash);
    if (!absl::IsDataLoss(verdict)) return verdict;
    entry.set_error(Printable(verdict.message()));
    return absl::OkStatus();
  }));
  return std::move(files.report());
}

}  // namespace weightlift
