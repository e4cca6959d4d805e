#include "loader/live/live_storage.h"

#include <algorithm>
#include <deque>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/parallel.h"
#include "base/status.h"
#include "base/text.h"
#include "base/units.h"

namespace weightlift {
namespace {

constexpr uint64_t kViewAlignment = 64;
constexpr uint64_t kSnapshotStepBytes = 8 * kMiB;
constexpr int kMostSnapshotThreads = 8;

uint64_t Aligned(uint64_t bytes) { return CeilDiv(bytes, kViewAlignment) * kViewAlignment; }

// The one file of a LiveStorage, which outlives it.
class LiveFile final : public File {
 public:
  LiveFile(const LiveStorage& storage, std::string name)
      : storage_(storage), name_(std::move(name)) {}

  const std::string& path() const override { return name_; }
  uint64_t size() const override { return storage_.bytes(); }
  const std::string& identity() const override { return name_; }
  bool in_memory() const override { return true; }
  double CachedShare() const override { return 1; }
  Route RouteFor(uint64_t /*offset*/, uint64_t /*bytes*/, Fallbacks& /*fallbacks*/) const override {
    return Route::kCached;
  }
  absl::Status CheckUnchanged() const override { return absl::OkStatus(); }

  absl::Status Read(uint64_t offset, Scatter into) const override {
    for (const std::span<std::byte> span : into) {
      WL_RETURN_IF_ERROR(storage_.Read(offset, span));
      offset += span.size();
    }
    return absl::OkStatus();
  }

 private:
  const LiveStorage& storage_;
  const std::string name_;
};

// A ReadQueue whose reads are done as they are submitted.
class ImmediateQueue final : public ReadQueue {
 public:
  absl::Status Submit(int tag, const File& file, Route /*route*/, uint64_t offset,
                      Scatter into) override {
    WL_RETURN_IF_ERROR(file.Read(offset, into));
    done_.push_back(tag);
    return absl::OkStatus();
  }

  absl::StatusOr<int> Wait() override {
    const int tag = done_.front();
    done_.pop_front();
    return tag;
  }

 private:
  std::deque<int> done_;
};

}  // namespace

StoredFile LiveFileOf(uint32_t host, uint64_t bytes) {
  const std::string name = absl::StrCat("rank ", host);
  return {.name = name, .size = bytes, .identity = name, .holder = host};
}

absl::StatusOr<HostMemory> HostMemoryFor(std::string_view what, uint64_t bytes,
                                         uint64_t used_bytes) {
  for (const MemoryPool& pool : HostMemoryPools()) {
    if (used_bytes <= pool.free_bytes) continue;
    return absl::ResourceExhaustedError(
        absl::StrCat(what, " does not fit in ", pool.description, ": it needs ",
                     FormatBytes(used_bytes), " and ", FormatBytes(pool.free_bytes), " is free"));
  }
  Fallbacks unreported;
  return HostMemory::Allocate(std::max<uint64_t>(bytes, 1), unreported);
}

uint64_t LiveStorage::Add(LiveView view) {
  const uint64_t offset = bytes_;
  bytes_ += Aligned(view.bytes());
  if (view.bytes() > 0) views_.emplace(offset, std::move(view));
  return offset;
}

absl::Status LiveStorage::Snapshot(std::span<const uint64_t> offsets) {
  // A part of one view, and its place in the snapshot.
  struct Step {
    const LiveView* view;
    uint64_t offset;
    uint64_t at;
  };
  std::vector<Step> steps;
  std::map<uint64_t, LiveView> copies;
  uint64_t total = 0;
  for (const uint64_t offset : offsets) {
    const LiveView& view = views_.at(offset);
    copies[offset] = {.address = total, .shape = {view.bytes()}, .strides = {1}};
    for (uint64_t done = 0; done < view.bytes(); done += kSnapshotStepBytes)
      steps.push_back({&view, done, total + done});
    total += Aligned(view.bytes());
  }
  WL_ASSIGN_OR_RETURN(HostMemory memory, HostMemoryFor("a copy of the shards", total, total));
  WL_RETURN_IF_ERROR(
      ParallelFor(steps.size(), std::min(UsableCores(), kMostSnapshotThreads), [&](size_t i) {
        const auto& [view, offset, at] = steps[i];
        return view->Read(offset, memory.span().subspan(
                                      at, std::min(view->bytes() - offset, kSnapshotStepBytes)));
      }));
  for (auto& [offset, copy] : copies)
    copy.address += reinterpret_cast<Address>(memory.span().data());
  views_ = std::move(copies);
  snapshot_ = std::move(memory);
  return absl::OkStatus();
}

absl::Status LiveStorage::Read(uint64_t offset, std::span<std::byte> into) const {
  while (!into.empty()) {
    const auto next = views_.upper_bound(offset);
    const auto at = next == views_.begin() ? views_.end() : std::prev(next);
    const uint64_t end = at == views_.end() ? 0 : at->first + at->second.bytes();
    const uint64_t gap_end = next == views_.end() ? UINT64_MAX : next->first;
    const std::span<std::byte> part =
        into.first(std::min<uint64_t>(into.size(), (offset < end ? end : gap_end) - offset));
    if (offset < end) {
      WL_RETURN_IF_ERROR(at->second.Read(offset - at->first, part));
    } else {
      std::ranges::fill(part, std::byte{0});
    }
    offset += part.size();
    into = into.subspan(part.size());
  }
  return absl::OkStatus();
}

absl::StatusOr<EntryKind> LiveStorage::Stat(const std::string& path) {
  if (path == kLivePath) return EntryKind::kFolder;
  WL_RETURN_IF_ERROR(Open(path).status());
  return EntryKind::kFile;
}

absl::StatusOr<std::vector<std::string>> LiveStorage::List(const std::string& /*folder*/) {
  return std::vector{LiveFileOf(host_, bytes_).name};
}

absl::StatusOr<std::unique_ptr<File>> LiveStorage::Open(const std::string& path) {
  std::string name = LiveFileOf(host_, bytes_).name;
  if (path != absl::StrCat(kLivePath, "/", name)) return absl::NotFoundError(path + " is not here");
  return std::make_unique<LiveFile>(*this, std::move(name));
}

std::unique_ptr<ReadQueue> LiveStorage::NewQueue(int /*depth*/, Fallbacks& /*fallbacks*/) {
  return std::make_unique<ImmediateQueue>();
}

}  // namespace weightlift
