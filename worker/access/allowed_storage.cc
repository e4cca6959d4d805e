#include "worker/access/allowed_storage.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <deque>
#include <filesystem>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/descriptor.h"
#include "base/status.h"
#include "base/text.h"
#include "loader/storage/address.h"
#include "worker/access/allowed_addresses.h"

namespace weightlift {
namespace {

using Path = std::filesystem::path;

constexpr int kMaxLinks = 40;  // As in Linux.

bool IsUnder(const Path& path, const Path& folder) {
  return std::ranges::mismatch(folder, path).in1 == folder.end();
}

// A Storage that is confined to the --allow prefixes. Each call first follows the path by name, so
// that nothing outside is opened and no error speaks of what is there. As links can change
// meanwhile, it then checks what the kernel really opened.
class AllowedStorage final : public Storage {
 public:
  AllowedStorage(std::unique_ptr<Storage> inner, std::vector<Path> prefixes,
                 std::vector<std::string> addresses)
      : inner_(std::move(inner)),
        prefixes_(std::move(prefixes)),
        addresses_(std::move(addresses)) {}

  absl::StatusOr<std::string> ResolveVersion(const std::string& path) override {
    return IsAddress(path) ? AtAddress(path, &Storage::ResolveVersion) : path;
  }

  absl::StatusOr<EntryKind> Stat(const std::string& path) override {
    return IsAddress(path) ? AtAddress(path, &Storage::Stat) : WhilePinned(path, &Storage::Stat);
  }

  absl::StatusOr<std::vector<std::string>> List(const std::string& folder) override {
    return IsAddress(folder) ? AtAddress(folder, &Storage::List)
                             : WhilePinned(folder, &Storage::List);
  }

  absl::StatusOr<std::unique_ptr<File>> Open(const std::string& path) override {
    if (IsAddress(path)) return AtAddress(path, &Storage::Open);
    WL_RETURN_IF_ERROR(Resolve(path).status());
    WL_ASSIGN_OR_RETURN(std::unique_ptr<File> file, inner_->Open(path));
    WL_ASSIGN_OR_RETURN(const std::string real, file->RealPath());
    if (!IsAllowed(real)) return Denied(path);
    return file;
  }

  std::unique_ptr<ReadQueue> NewQueue(int depth, Fallbacks& fallbacks) override {
    return inner_->NewQueue(depth, fallbacks);
  }

  PublishedHash HashOf(const File& file) override { return inner_->HashOf(file); }
  absl::StatusOr<CachePlace> PlaceInCache(const File& file) override {
    return inner_->PlaceInCache(file);
  }
  absl::Status NoteFetched(const std::string& named, const std::string& resolved,
                           bool replace) override {
    return inner_->NoteFetched(named, resolved, replace);
  }

 private:
  bool IsAllowed(const Path& real) const {
    return std::ranges::any_of(prefixes_,
                               [&](const Path& prefix) { return IsUnder(real, prefix); });
  }

  // Whether the prefixes alone tell a client that it may know of this folder.
  bool IsKnown(const Path& real) const {
    return IsAllowed(real) || std::ranges::any_of(prefixes_, [&](const Path& prefix) {
             return IsUnder(prefix, real);
           });
  }

  absl::Status Denied(const std::string& path, const Path& link_target = {}) const {
    std::vector<std::string> allowed = addresses_;
    for (const Path& prefix : prefixes_) allowed.push_back(prefix);
    return absl::PermissionDeniedError(absl::StrCat(
        Printable(path),
        link_target.empty()
            ? ""
            : absl::StrCat(" leads by a link to ", Printable(link_target.native()), ", which"),
        " is outside what this worker may read: ", ListSome(allowed),
        "; start the worker with --allow for a folder that holds it"));
  }

  // The allowed place that `path` leads to, or would if it existed.
  absl::StatusOr<Path> Resolve(const std::string& path) const {
    if (path.size() >= PATH_MAX || path.find('\0') != std::string::npos) {
      return absl::InvalidArgumentError(absl::StrCat(Quote(path), " is not a path"));
    }
    if (!path.starts_with('/')) {
      return absl::InvalidArgumentError(absl::StrCat(
          Quote(path), " is a relative path; give a worker an absolute one, under its --allow"));
    }
    const Path given = path;
    std::deque<Path> rest(given.begin(), given.end());
    Path at;
    Path link_target;      // Only ever of an allowed link, whose text is no secret.
    size_t from_link = 0;  // How many of `rest` are the leading ".." of a link's target.
    for (int links = 0; !rest.empty();) {
      const Path name = std::move(rest.front());
      rest.pop_front();
      if (name.empty() || name == ".") continue;
      if (name == "..") {
        // Coming back out of a folder would show that it exists.
        if (from_link == 0 && !IsKnown(at)) return Denied(path, link_target);
        from_link -= std::min<size_t>(from_link, 1);
        at = at.parent_path();
        continue;
      }
      at /= name;
      std::error_code no_link;
      const Path target = std::filesystem::read_symlink(at, no_link);
      if (no_link) continue;
      if (++links > kMaxLinks) break;
      if (IsAllowed(at)) link_target = (at.parent_path() / target).lexically_normal();
      at = at.parent_path();
      rest.insert(rest.begin(), target.begin(), target.end());
      from_link = std::ranges::distance(
          target.begin(), std::ranges::find_if(target, [](const Path& p) { return p != ".."; }));
    }
    if (!IsAllowed(at)) return Denied(path, IsAllowed(link_target) ? Path() : link_target);
    return at;
  }

  template <typename T>
  absl::StatusOr<T> AtAddress(const std::string& address,
                              absl::StatusOr<T> (Storage::*call)(const std::string&)) {
    const auto covers = [&](const std::string& prefix) { return IsUnderAddress(address, prefix); };
    if (std::ranges::none_of(addresses_, covers)) return Denied(WithoutSecrets(address));
    return (*inner_.*call)(address);
  }

  // Makes a call on whatever `path` leads to now, even if it comes to lead elsewhere.
  template <typename T>
  absl::StatusOr<T> WhilePinned(const std::string& path,
                                absl::StatusOr<T> (Storage::*call)(const std::string&)) {
    WL_ASSIGN_OR_RETURN(const Path resolved, Resolve(path));
    const Descriptor pin(open(resolved.c_str(), O_PATH | O_CLOEXEC));
    if (!pin.valid()) {
      const int error = errno;
      WL_RETURN_IF_ERROR(inner_->Stat(path).status());  // For its wording.
      return absl::Status(absl::ErrnoToStatusCode(error),
                          absl::StrCat("cannot open ", Printable(path), ": ", ErrnoText(error)));
    }
    const std::string pinned = absl::StrCat("/proc/self/fd/", pin.get());
    std::error_code no_proc;
    const Path real = std::filesystem::read_symlink(pinned, no_proc);
    if (no_proc) return absl::FailedPreconditionError("--allow needs /proc to be mounted");
    if (!IsAllowed(real)) return Denied(path);
    absl::StatusOr<T> result = (*inner_.*call)(pinned);
    if (result.ok()) return result;
    return absl::Status(result.status().code(), absl::StrReplaceAll(result.status().message(),
                                                                    {{pinned, Printable(path)}}));
  }

  const std::unique_ptr<Storage> inner_;
  const std::vector<Path> prefixes_;
  const std::vector<std::string> addresses_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Storage>> NewAllowedStorage(
    std::unique_ptr<Storage> inner, const std::vector<std::string>& prefixes) {
  if (prefixes.empty()) {
    return absl::InvalidArgumentError("give --allow a folder that the worker may read");
  }
  std::vector<Path> resolved;
  std::vector<std::string> addresses;
  for (const std::string& prefix : prefixes) {
    if (IsAddress(prefix)) {
      WL_ASSIGN_OR_RETURN(addresses.emplace_back(), ParseAddressPrefix(prefix));
      continue;
    }
    std::error_code error;
    resolved.push_back(std::filesystem::canonical(prefix, error));
    if (!error) continue;
    return absl::Status(absl::ErrnoToStatusCode(error.value()),
                        absl::StrCat("--allow ", Quote(prefix), ": ", error.message()));
  }
  return std::make_unique<AllowedStorage>(std::move(inner), std::move(resolved),
                                          std::move(addresses));
}

}  // namespace weightlift
