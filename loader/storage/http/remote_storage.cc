#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <list>
#include <mutex>
#include <random>
#include <utility>

#include "absl/hash/hash.h"
#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/status.h"
#include "base/text.h"
#include "base/units.h"
#include "loader/storage/http/object_store.h"
#include "loader/storage/http/range_read.h"

namespace weightlift {
namespace {

// A read of a file's first few bytes fetches this many, or a thousandth of the file if that is
// less. Most headers then need no second request.
constexpr uint64_t kHeadBytes = 16 * kKiB;
constexpr uint64_t kSampleBytes = 4 * kKiB;

using Spans = std::vector<std::span<std::byte>>;

uint64_t BytesIn(Scatter into) {
  uint64_t bytes = 0;
  for (const std::span<std::byte> span : into) bytes += span.size();
  return bytes;
}

// A cursor that hands out a Scatter's memory from front to back.
class ScatterCursor {
 public:
  explicit ScatterCursor(Scatter spans) : spans_(spans) {}

  Spans Take(uint64_t bytes) {
    Spans taken;
    while (bytes > 0) {
      for (; current_.empty(); spans_ = spans_.subspan(1)) current_ = spans_.front();
      taken.push_back(current_.first(std::min<uint64_t>(bytes, current_.size())));
      current_ = current_.subspan(taken.back().size());
      bytes -= taken.back().size();
    }
    return taken;
  }

 private:
  Scatter spans_;
  std::span<std::byte> current_;
};

// A ReadQueue that splits each read into RangeReads, and advances them in Start and Wait.
class RemoteQueue final : public ReadQueue {
 public:
  explicit RemoteQueue(std::shared_ptr<ReadPacer> pacer) : context_{.pacer = std::move(pacer)} {}

  ~RemoteQueue() override { GiveUp(); }

  absl::Status Submit(int tag, const File& file, Route, uint64_t offset, Scatter into) override;

  // Wait reports any failure.
  void Start(int tag, OpenObject& open, uint64_t offset, Scatter into) {
    Pending& read = reads_.emplace_back(tag, BytesIn(into));
    const uint64_t count = context_.pacer->Admit(read.bytes);
    const uint64_t size = open.object().facts().size;
    if (offset > size || read.bytes > size - offset) {
      failure_.Update(absl::DataLossError(
          absl::StrCat(Printable(open.address()), " is truncated: it has ", Count(size, "byte"),
                       ", too few for ", read.bytes, " at offset ", offset)));
    }
    ScatterCursor cursor(into);
    for (uint64_t i = 0, left = read.bytes; i < count && failure_.ok() && !aborted_; ++i) {
      const uint64_t bytes = left / (count - i);
      RangeRead& range =
          read.ranges.emplace_back(context_, open, offset + read.bytes - left, cursor.Take(bytes));
      left -= bytes;
      absl::Time wake;
      failure_ = range.Advance(SteadyNow(), wake).status();
    }
  }

  absl::StatusOr<int> Wait() override {
    while (Check().ok()) {
      CHECK(!reads_.empty());
      const absl::Time now = SteadyNow();
      absl::Time wake = now + absl::Seconds(1);
      AdvanceAll(now, wake);
      if (!failure_.ok()) break;
      const auto done = std::ranges::find_if(reads_, [](Pending& r) { return r.ranges.empty(); });
      if (done != reads_.end()) {
        const int tag = done->tag;
        context_.pacer->Retire(done->bytes);
        reads_.erase(done);
        return tag;
      }
      context_.notification->Wait(wake - SteadyNow());
    }
    GiveUp();
    return failure_;
  }

  void Abort() override {
    aborted_ = true;
    context_.notification->Notify();
  }

 private:
  // A submitted read that Wait has not returned yet.
  struct Pending {
    Pending(int tag, uint64_t bytes) : tag(tag), bytes(bytes) {}
    int tag;
    uint64_t bytes;
    // Its ranges that are not done.
    std::list<RangeRead> ranges;
  };

  const absl::Status& Check() {
    if (aborted_) failure_.Update(absl::CancelledError("the read was given up"));
    if (process_ != getpid()) {
      failure_.Update(absl::FailedPreconditionError("a read cannot go on in a forked child"));
    }
    return failure_;
  }

  void AdvanceAll(absl::Time now, absl::Time& wake) {
    for (Pending& read : reads_) {
      read.ranges.remove_if([&](RangeRead& range) {
        if (!failure_.ok()) return false;
        const absl::StatusOr<bool> done = range.Advance(now, wake);
        failure_ = done.status();
        return done.value_or(false);
      });
    }
  }

  void GiveUp() {
    for (const Pending& read : reads_) context_.pacer->Retire(read.bytes);
    reads_.clear();
  }

  RangeContext context_;
  const pid_t process_ = getpid();
  std::list<Pending> reads_;
  absl::Status failure_;
  std::atomic<bool> aborted_ = false;
};

// A File that is read by range requests. It caches its first bytes, for the header.
class RemoteFile final : public File {
 public:
  RemoteFile(const std::string& address, std::shared_ptr<const RemoteObject> object,
             std::shared_ptr<ReadPacer> pacer)
      : open_(address, std::move(object)), pacer_(std::move(pacer)) {}

  const std::string& path() const override { return open_.address(); }
  uint64_t size() const override { return open_.object().facts().size; }
  const std::string& identity() const override { return identity_; }
  std::string stamp() const override { return open_.object().facts().version; }
  bool shared() const override { return true; }
  bool remote() const override { return true; }

  Route RouteFor(uint64_t, uint64_t, Fallbacks& fallbacks) const override {
    if (open_.object().facts().version.empty()) {
      fallbacks.Add(
          "pinning a version refused (the server sends no ETag or Last-Modified that tells one); "
          "a file that is replaced while it is read is noticed only by its size");
    }
    return Route::kBuffered;
  }

  // Each response has been checked before its bytes were taken, so all are of one version.
  absl::Status CheckUnchanged() const override { return absl::OkStatus(); }

  absl::Status Read(uint64_t offset, Scatter into) const override {
    const uint64_t bytes = BytesIn(into);
    const uint64_t head_bytes = std::min(kHeadBytes, size() / 1024);
    if (offset >= head_bytes) return ReadFromServer(offset, into);
    std::unique_lock lock(head_mutex_);
    if (head_.empty() && offset == 0 && bytes < head_bytes) {
      std::vector<std::byte> head(head_bytes);
      WL_RETURN_IF_ERROR(ReadFromServer(0, std::array{std::span(head)}));
      head_ = std::move(head);
    }
    const uint64_t known = head_.empty() ? 0 : std::min(bytes, head_bytes - offset);
    lock.unlock();
    ScatterCursor cursor(into);
    for (const std::span<std::byte> span : cursor.Take(known)) {
      std::memcpy(span.data(), &head_[offset], span.size());
      offset += span.size();
    }
    return ReadFromServer(offset, cursor.Take(bytes - known));
  }

  OpenObject& open() const { return open_; }

  // Makes up an identity for a file with no version. No other process gets this identity, so
  // workers compare headers and contents. In this one it lasts for as long as the size and three
  // small parts do.
  absl::Status IdentifyBySample() {
    static const uint64_t process = absl::HashOf(std::random_device()(), JitterSeed());
    std::string sample(std::min(kSampleBytes, size()), '\0');
    const uint64_t last = size() - sample.size();
    identity_ = absl::StrCat("unversioned ", process, " ", path(), " ", size());
    for (const uint64_t offset : {uint64_t{0}, last / 2, last}) {
      const absl::Status read =
          ReadFromServer(offset, std::array{std::as_writable_bytes(std::span(sample))});
      // A server that ignores Range can still give an index whole.
      if (absl::IsFailedPrecondition(read)) break;
      WL_RETURN_IF_ERROR(read);
      absl::StrAppend(&identity_, " ", absl::HashOf(sample));
      if (last == 0) break;
    }
    return absl::OkStatus();
  }

 private:
  absl::Status ReadFromServer(uint64_t offset, Scatter into) const {
    RemoteQueue queue(pacer_);
    queue.Start(0, open_, offset, into);
    return queue.Wait().status();
  }

  mutable OpenObject open_;
  const std::shared_ptr<ReadPacer> pacer_;
  std::string identity_ = absl::StrCat(path(), "\n", stamp());
  mutable std::mutex head_mutex_;
  // Set once.
  mutable std::vector<std::byte> head_;
};

absl::Status RemoteQueue::Submit(int tag, const File& file, Route, uint64_t offset, Scatter into) {
  const auto* remote = dynamic_cast<const RemoteFile*>(&file);
  CHECK(remote != nullptr) << file.path();
  Start(tag, remote->open(), offset, into);
  return absl::OkStatus();
}

// The Storage over an ObjectStore. All its reads share one ReadPacer.
class RemoteStorage final : public Storage {
 public:
  explicit RemoteStorage(std::unique_ptr<ObjectStore> store) : store_(std::move(store)) {}

  absl::StatusOr<EntryKind> Stat(const std::string& path) override { return store_->Stat(path); }

  absl::StatusOr<std::vector<std::string>> List(const std::string& folder) override {
    return store_->List(folder);
  }

  absl::StatusOr<std::unique_ptr<File>> Open(const std::string& path) override {
    WL_ASSIGN_OR_RETURN(std::shared_ptr<const RemoteObject> object, store_->Find(path));
    auto file = std::make_unique<RemoteFile>(path, std::move(object), pacer_);
    if (file->stamp().empty()) WL_RETURN_IF_ERROR(file->IdentifyBySample());
    return file;
  }

  std::unique_ptr<ReadQueue> NewQueue(int, Fallbacks&) override {
    return std::make_unique<RemoteQueue>(pacer_);
  }

  PublishedHash HashOf(const File& file) override {
    return dynamic_cast<const RemoteFile&>(file).open().object().facts().hash;
  }

 private:
  const std::unique_ptr<ObjectStore> store_;
  const std::shared_ptr<ReadPacer> pacer_ = std::make_shared<ReadPacer>();
};

}  // namespace

std::unique_ptr<Storage> NewRemoteStorage(std::unique_ptr<ObjectStore> store) {
  return std::make_unique<RemoteStorage>(std::move(store));
}

}  // namespace weightlift
