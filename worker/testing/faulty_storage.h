#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "base/status.h"
#include "loader/storage/local/local_storage.h"

namespace weightlift {

// A test double: local storage whose reads can be failed or held.
class FaultyStorage final : public Storage {
 public:
  absl::StatusOr<EntryKind> Stat(const std::string& path) override { return inner_->Stat(path); }
  absl::StatusOr<std::vector<std::string>> List(const std::string& folder) override {
    return inner_->List(folder);
  }
  absl::StatusOr<std::unique_ptr<File>> Open(const std::string& path) override {
    WL_ASSIGN_OR_RETURN(std::unique_ptr<File> file, inner_->Open(path));
    return std::make_unique<FaultyFile>(*this, std::move(file));
  }
  std::unique_ptr<ReadQueue> NewQueue(int depth, Fallbacks& fallbacks) override {
    return inner_->NewQueue(depth, fallbacks);
  }

  void Resume() {
    hold = false;
    hold.notify_all();
  }

  std::atomic<uint64_t> bytes = 0;
  std::atomic<bool> fail = false;
  std::atomic<bool> hold = false;
  std::atomic<int> held = 0;

 private:
  // A file whose reads obey the storage's `hold` and `fail`.
  class FaultyFile final : public File {
   public:
    FaultyFile(FaultyStorage& storage, std::unique_ptr<File> inner)
        : storage_(storage), inner_(std::move(inner)) {}

    const std::string& path() const override { return inner_->path(); }
    uint64_t size() const override { return inner_->size(); }
    const std::string& identity() const override { return inner_->identity(); }
    absl::Status CheckUnchanged() const override { return inner_->CheckUnchanged(); }
    Route RouteFor(uint64_t, uint64_t, Fallbacks&) const override { return Route::kCached; }
    absl::Status Read(uint64_t offset, Scatter into) const override {
      if (storage_.hold) ++storage_.held;
      storage_.hold.wait(true);
      if (storage_.fail) return absl::DataLossError("bad sector");
      for (const std::span<std::byte> span : into) storage_.bytes += span.size();
      return inner_->Read(offset, into);
    }

   private:
    FaultyStorage& storage_;
    std::unique_ptr<File> inner_;
  };

  std::unique_ptr<Storage> inner_ = NewLocalStorage();
};

}  // namespace weightlift
