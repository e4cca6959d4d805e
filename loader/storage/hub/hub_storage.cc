#include <atomic>
#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "loader/storage/hub/catalogue.h"
#include "loader/storage/local/local_storage.h"
#include "loader/storage/registry.h"

namespace weightlift {
namespace {

// A cached file of a commit whose other weights may have to be fetched. Which files a load needs is
// not known here, and they must be all remote or all local, so this one passes for remote.
class PartlyCachedFile final : public File {
 public:
  PartlyCachedFile(std::unique_ptr<File> local, const std::string& commit)
      : local_(std::move(local)), stamp_(absl::StrCat(commit, " ", local_->identity())) {}

  const File& local() const { return *local_; }

  const std::string& path() const override { return local_->path(); }
  uint64_t size() const override { return local_->size(); }
  // The local file's identity, not the commit's: nothing has checked the cache, and another host's
  // may differ.
  const std::string& identity() const override { return local_->identity(); }
  std::string stamp() const override { return stamp_; }
  bool in_memory() const override { return local_->in_memory(); }
  bool shared() const override { return local_->shared(); }
  bool remote() const override { return true; }
  double CachedShare() const override { return local_->CachedShare(); }
  absl::Status Read(uint64_t offset, Scatter into) const override {
    return local_->Read(offset, into);
  }
  Route RouteFor(uint64_t /*offset*/, uint64_t /*bytes*/, Fallbacks& /*fallbacks*/) const override {
    return Route::kBuffered;
  }
  absl::Status CheckUnchanged() const override { return local_->CheckUnchanged(); }

 private:
  const std::unique_ptr<File> local_;
  const std::string stamp_;
};

// A ReadQueue that reads from the Hub and from the cache side by side.
class HubQueue final : public ReadQueue {
 public:
  HubQueue(std::unique_ptr<ReadQueue> remote, int depth, Fallbacks& fallbacks)
      : remote_(std::move(remote)), depth_(depth), fallbacks_(fallbacks) {}

  absl::Status Submit(int tag, const File& file, Route route, uint64_t offset,
                      Scatter into) override {
    const auto* cached = dynamic_cast<const PartlyCachedFile*>(&file);
    if (cached == nullptr && file.remote()) return remote_->Submit(tag, file, route, offset, into);
    if (local_ == nullptr) local_ = NewLocalStorage()->NewQueue(depth_, fallbacks_);
    ++local_reads_;
    return local_->Submit(tag, cached == nullptr ? file : cached->local(), route, offset, into);
  }

  absl::StatusOr<int> Wait() override {
    if (aborted_) return absl::CancelledError("the read was given up");
    if (local_reads_ == 0) return remote_->Wait();
    --local_reads_;
    return local_->Wait();
  }

  void Abort() override {
    remote_->Abort();
    aborted_ = true;
  }

 private:
  const std::unique_ptr<ReadQueue> remote_;
  const int depth_;
  Fallbacks& fallbacks_;
  std::unique_ptr<ReadQueue> local_;
  int local_reads_ = 0;
  std::atomic<bool> aborted_ = false;
};

// The Storage of hf://. It opens a file in the local cache if that has it, and else on the Hub.
class HubStorage final : public Storage {
 public:
  explicit HubStorage(std::unique_ptr<HubCatalogue> catalogue)
      : catalogue_(*catalogue), remote_(NewRemoteStorage(std::move(catalogue))) {}

  absl::StatusOr<std::string> ResolveVersion(const std::string& path) override {
    WL_ASSIGN_OR_RETURN(const HubAddress resolved, catalogue_.ResolveVersion(path));
    return resolved.Text();
  }

  absl::StatusOr<EntryKind> Stat(const std::string& path) override { return remote_->Stat(path); }

  absl::StatusOr<std::vector<std::string>> List(const std::string& folder) override {
    return remote_->List(folder);
  }

  absl::StatusOr<std::unique_ptr<File>> Open(const std::string& path) override {
    WL_ASSIGN_OR_RETURN(const HubCatalogue::Copy copy, catalogue_.FindCopy(path));
    if (copy.path.empty()) return remote_->Open(path);
    // The file keeps its hf:// address as its path, which is what a worker is allowed to open
    // again.
    WL_ASSIGN_OR_RETURN(std::unique_ptr<File> file, OpenLocalFile(copy.path, path));
    if (file->size() != copy.size) return remote_->Open(path);
    if (copy.complete) return file;
    return std::make_unique<PartlyCachedFile>(std::move(file), copy.commit);
  }

  std::unique_ptr<ReadQueue> NewQueue(int depth, Fallbacks& fallbacks) override {
    return std::make_unique<HubQueue>(remote_->NewQueue(depth, fallbacks), depth, fallbacks);
  }

 private:
  HubCatalogue& catalogue_;  // Owned by `remote_`.
  const std::unique_ptr<Storage> remote_;
};

// hf://org/model[@revision][/path]. The files of a complete local cache are not remote(), and
// need the queue of a local Storage.
std::unique_ptr<Storage> NewHubStorage(const std::string& /*given*/) {
  return std::make_unique<HubStorage>(std::make_unique<HubCatalogue>());
}

const DriverRegistration hub_driver({"hf"}, NewHubStorage);

}  // namespace
}  // namespace weightlift
