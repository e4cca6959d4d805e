#include "loader/storage/registry.h"

#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "loader/cache/hashes.h"
#include "loader/cache/version_cache.h"
#include "loader/storage/address.h"
#include "loader/storage/local/local_storage.h"

namespace weightlift {
namespace {

auto& RegisteredDrivers() {
  static absl::NoDestructor<
      std::vector<std::pair<std::vector<const char*>, DriverRegistration::Factory>>>
      drivers;
  return *drivers;
}

// A Storage that forwards each call to the driver of the path's scheme.
class AnyStorage final : public Storage {
 public:
  explicit AnyStorage(const std::string& given) {
    drivers_[""] = NewLocalStorage();
    for (const auto& [schemes, factory] : RegisteredDrivers()) {
      std::unique_ptr<Storage> made = factory(given);
      // The Hub has a cache of its own.
      const std::shared_ptr<Storage> driver = schemes.front() == std::string_view("hf")
                                                  ? std::move(made)
                                                  : WithVersionCache(std::move(made), given);
      for (const char* scheme : schemes) drivers_[scheme] = driver;
    }
    if (const std::string shown = WithoutSecrets(given);
        shown != given && !given.starts_with("http")) {
      refusal_ = absl::InvalidArgumentError(
          absl::StrCat("the address of ", Printable(shown),
                       " takes no password or query; give credentials in the environment"));
    }
  }

  absl::StatusOr<std::string> ResolveVersion(const std::string& path) override {
    return Call(&Storage::ResolveVersion, path);
  }
  absl::StatusOr<EntryKind> Stat(const std::string& path) override {
    return Call(&Storage::Stat, path);
  }
  absl::StatusOr<std::vector<std::string>> List(const std::string& folder) override {
    return Call(&Storage::List, folder);
  }
  absl::StatusOr<std::unique_ptr<File>> Open(const std::string& path) override {
    return Call(&Storage::Open, path);
  }

  std::unique_ptr<ReadQueue> NewQueue(int depth, Fallbacks& fallbacks) override {
    return std::make_unique<Queue>(drivers_, depth, fallbacks);
  }

  PublishedHash HashOf(const File& file) override {
    return IsAddress(file.path()) ? DriverOf(file.path()).HashOf(file)
                                  : HashOfLinkedBlob(file.path());
  }
  absl::StatusOr<CachePlace> PlaceInCache(const File& file) override {
    return DriverOf(file.path()).PlaceInCache(file);
  }
  absl::Status NoteFetched(const std::string& named, const std::string& resolved,
                           bool replace) override {
    return DriverOf(resolved).NoteFetched(named, resolved, replace);
  }

 private:
  // For a path that has been opened.
  Storage& DriverOf(const std::string& path) { return *drivers_.find(SchemeOf(path))->second; }

  using Drivers = std::map<std::string, std::shared_ptr<Storage>, std::less<>>;

  // A ReadQueue that forwards to a queue of the driver whose file it is given.
  class Queue final : public ReadQueue {
   public:
    Queue(Drivers drivers, int depth, Fallbacks& fallbacks)
        : drivers_(std::move(drivers)), depth_(depth), fallbacks_(fallbacks) {}

    absl::Status Submit(int tag, const File& file, Route route, uint64_t offset,
                        Scatter into) override {
      Storage* driver = drivers_.find(file.remote() ? SchemeOf(file.path()) : "")->second.get();
      if (driver != driver_) WL_RETURN_IF_ERROR(Become(*driver, file));
      ++in_flight_;
      return inner_->Submit(tag, file, route, offset, into);
    }

    absl::StatusOr<int> Wait() override {
      --in_flight_;
      return inner_->Wait();
    }

    void Abort() override {
      const std::scoped_lock lock(mutex_);
      aborted_ = true;
      if (inner_ != nullptr) inner_->Abort();
    }

   private:
    absl::Status Become(Storage& driver, const File& file) {
      if (in_flight_ > 0) {
        return absl::AbortedError(absl::StrCat("the local cache of ", Printable(file.path()),
                                               " changed during the load; load it again"));
      }
      const std::scoped_lock lock(mutex_);
      driver_ = &driver;
      inner_ = driver.NewQueue(depth_, fallbacks_);
      if (aborted_) inner_->Abort();
      return absl::OkStatus();
    }

    const Drivers drivers_;  // A read that hangs can outlast the storage.
    const int depth_;
    Fallbacks& fallbacks_;
    Storage* driver_ = nullptr;
    int in_flight_ = 0;
    std::mutex mutex_;  // For Abort.
    bool aborted_ = false;
    std::unique_ptr<ReadQueue> inner_;
  };

  template <typename T>
  absl::StatusOr<T> Call(absl::StatusOr<T> (Storage::*call)(const std::string&),
                         const std::string& path) {
    WL_RETURN_IF_ERROR(refusal_);
    const auto driver = drivers_.find(SchemeOf(path));
    if (driver != drivers_.end()) return (*driver->second.*call)(path);
    return absl::InvalidArgumentError(
        absl::StrCat("cannot read ", Printable(path),
                     "; an address starts with s3://, gs://, hf://, https:// or http://"));
  }

  Drivers drivers_;
  absl::Status refusal_;
};

}  // namespace

DriverRegistration::DriverRegistration(std::initializer_list<const char*> schemes,
                                       Factory factory) noexcept {
  RegisteredDrivers().emplace_back(schemes, factory);
}

std::unique_ptr<Storage> NewAnyStorage(const std::string& given) {
  return std::make_unique<AnyStorage>(given);
}

}  // namespace weightlift
