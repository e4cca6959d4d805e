#include "loader/pipeline/file_checks.h"

#include <algorithm>
#include <new>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/no_thread.h"
#include "base/parallel.h"
#include "base/status.h"
#include "base/text.h"
#include "loader/cache/hashes.h"

namespace weightlift {
namespace {

// A host that reads so much of a file's tensors reads the rest too, to check it.
constexpr double kNearlyAll = 0.97;
constexpr int kMostHashThreads = 32;

// How many bytes of each file the plan's blocks cover.
std::map<uint32_t, uint64_t> BytesByFile(const Weights& weights) {
  std::map<uint32_t, uint64_t> bytes;
  BlockStream blocks(weights.plan(), weights.placement());
  while (const std::optional<Block> block = blocks.Next())
    bytes[block->file] += block->range.size();
  return bytes;
}

}  // namespace

FileChecks::Entry& FileChecks::Add(uint32_t index, const File& file) {
  Entry& entry = entries_[index];
  entry.file = &file;
  entry.hash =
      HashToCheck(*storage_, file,
                  options_.manifest == nullptr ? std::string_view()
                                               : options_.manifest->files()[index].recorded_hash);
  entry.checked = HasPassed(file, entry.hash);
  entry.uncached = options_.cache && file.local_copy() == nullptr;
  return entry;
}

bool FileChecks::NeedsPass(const Entry& entry) const {
  return entry.uncached || (options_.verify && !entry.checked && !entry.hash.empty());
}

void FileChecks::AddPass(Entry& entry) {
  entry.pass = std::make_unique<OrderedPass>(
      OrderedPass::Options{*storage_, *entry.file, [this, &entry] { return BeginPass(entry); },
                           [this, &entry](FilePass& pass) { return FinishPass(entry, pass); }});
}

absl::Status FileChecks::Begin(const Weights& weights, std::span<const std::unique_ptr<File>> files,
                               Progress& progress) {
  const std::scoped_lock lock(mutex_);
  std::vector<uint32_t> due;
  for (const uint32_t index : weights.plan().files()) {
    if (NeedsPass(Add(index, *files[index]))) due.push_back(index);
  }
  if (due.empty()) return absl::OkStatus();
  std::map<uint32_t, uint64_t> bytes = BytesByFile(weights);
  std::vector<Entry*> local;
  for (const uint32_t index : due) {
    const StoredFile& stored = weights.plan().plan().manifest().files()[index];
    const auto data_bytes = static_cast<double>(stored.size - stored.header_bytes);
    if (static_cast<double>(bytes[index]) < kNearlyAll * data_bytes) continue;
    Entry& entry = entries_[index];
    entry.file->local_copy() == nullptr ? AddPass(entry) : local.push_back(&entry);
  }
  if (local.empty()) return absl::OkStatus();
  try {
    thread_ = std::jthread([this, local, &progress](const std::stop_token& stop) {
      try {
        local_verdict_ = CheckLocal(local, progress, stop);
      } catch (const std::bad_alloc&) {
        local_verdict_ = absl::ResourceExhaustedError("the worker is out of memory");
      }
    });
  } catch (const std::system_error& error) {
    return NoThread(error);
  }
  return absl::OkStatus();
}

absl::Status FileChecks::CheckLocal(const std::vector<Entry*>& entries, Progress& progress,
                                    const std::stop_token& stop) {
  return ParallelFor(entries.size(), std::min(UsableCores(), kMostHashThreads), [&](size_t i) {
    Entry& entry = *entries[i];
    WL_RETURN_IF_ERROR(CheckWholeFile(*storage_, *entry.file, entry.hash, stop,
                                      [&](uint64_t /*bytes*/) { ++progress.steps; }));
    const std::scoped_lock lock(mutex_);
    entry.checked = true;
    return absl::OkStatus();
  });
}

absl::Status FileChecks::Finish(const std::stop_token& stop) {
  for (auto& [index, entry] : entries_) {
    if (entry.pass != nullptr) WL_RETURN_IF_ERROR(entry.pass->Complete(stop));
  }
  const std::stop_callback forward(
      stop, [source = thread_.get_stop_source()]() mutable { source.request_stop(); });
  if (thread_.joinable()) thread_.join();
  return local_verdict_;
}

void FileChecks::NoteRead(uint32_t index, const File& file, bool whole) {
  const std::scoped_lock lock(mutex_);
  if (const auto known = entries_.find(index); known != entries_.end()) {
    if (!whole && file.local_copy() == nullptr) known->second.fetched_again = true;
  } else if (Entry& entry = Add(index, file); whole && NeedsPass(entry)) {
    AddPass(entry);
  }
}

OrderedPass* FileChecks::PassOf(uint32_t index) const {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(index);
  return found == entries_.end() ? nullptr : found->second.pass.get();
}

absl::StatusOr<std::unique_ptr<CacheWriter>> FileChecks::NewWriter(const File& file) const {
  WL_ASSIGN_OR_RETURN(CachePlace place, storage_->PlaceInCache(file));
  if (file.size() > place.limit) {
    return absl::ResourceExhaustedError("a file is larger than WEIGHTLIFT_DOWNLOADS_LIMIT");
  }
  WL_ASSIGN_OR_RETURN(std::unique_ptr<CacheWriter> writer, CacheWriter::TryLock(std::move(place)));
  if (writer != nullptr) WL_RETURN_IF_ERROR(writer->Start(0));
  return writer;
}

FilePass FileChecks::BeginPass(const Entry& entry) {
  if (!options_.cache || entry.file->local_copy() != nullptr) return {*entry.file, entry.hash};
  absl::StatusOr<std::unique_ptr<CacheWriter>> writer = NewWriter(*entry.file);
  // With no writer and no error, another process is caching the file.
  if (writer.ok()) return {*entry.file, entry.hash, *std::move(writer)};
  FilePass pass(*entry.file, entry.hash);
  pass.GiveUpCaching(writer.status());
  return pass;
}

absl::Status FileChecks::FinishPass(Entry& entry, FilePass& pass) {
  const absl::Status verdict = pass.Finish();
  const std::scoped_lock lock(mutex_);
  entry.checked = verdict.ok() && !entry.hash.empty();
  if (entry.uncached) {
    const absl::Status& error = verdict.ok() ? pass.cache_error() : verdict;
    cache_error_.Update(error);
    entry.uncached = !error.ok();
  }
  return options_.verify ? verdict : absl::OkStatus();
}

internal::FileOutcomes FileChecks::Outcomes() const {
  const std::scoped_lock lock(mutex_);
  internal::FileOutcomes outcomes;
  for (const auto& [index, entry] : entries_) {
    entry.checked && !entry.fetched_again ? outcomes.add_checked(index)
                                          : outcomes.add_unchecked(index);
    if (!entry.hash.empty()) outcomes.set_any_hash(true);
    if (entry.uncached) outcomes.add_uncached(index);
  }
  outcomes.set_cache_error(Printable(cache_error_.message()));
  return outcomes;
}

}  // namespace weightlift
