#include "loader/storage/cloud/bucket_store.h"

#include <mutex>
#include <set>
#include <utility>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "base/clock.h"
#include "base/static_pattern.h"
#include "base/status.h"
#include "loader/checkpoint/messages.h"
#include "re2/re2.h"

namespace weightlift {
namespace {

using ObjectPointer = std::shared_ptr<const RemoteObject>;

constexpr int kPageKeys = 1000;
// A server may send short or empty pages, so they have a bound of their own.
constexpr size_t kNamesForEachPage = 50;
// How long a denied call waits for a metadata service. A new pod's may need a few seconds.
constexpr absl::Duration kCredentialsPatience = absl::Seconds(10);

BucketKey AsPrefix(BucketKey folder) {
  if (!folder.key.empty() && !folder.key.ends_with('/')) folder.key += '/';
  return folder;
}

absl::Status EndlessListing(const BucketKey& where) {
  return absl::UnavailableError(where.shown + ": the server's listing does not end");
}

// An ObjectStore that presents the keys of buckets as files and folders.
class BucketStore final : public ObjectStore {
 public:
  explicit BucketStore(std::shared_ptr<BucketApi> api) : api_(std::move(api)) {}

  absl::StatusOr<EntryKind> Stat(const std::string& address) override {
    WL_ASSIGN_OR_RETURN(const ObjectPointer object, Call(&BucketStore::ObjectOrFolder, address));
    return object == nullptr ? EntryKind::kFolder : EntryKind::kFile;
  }

  absl::StatusOr<ObjectPointer> Find(const std::string& address) override {
    WL_ASSIGN_OR_RETURN(ObjectPointer object, Call(&BucketStore::ObjectOrFolder, address));
    if (object == nullptr) return Refusal(Printable(address), " is a folder, not a file");
    return object;
  }

  absl::StatusOr<std::vector<std::string>> List(const std::string& folder) override {
    return Call(&BucketStore::Names, folder);
  }

 private:
  // Repeats a call that is denied while a metadata service does not answer. A bucket that has
  // served an anonymous call is public, so its denials stand: it may well refuse to be listed.
  template <typename T>
  absl::StatusOr<T> Call(absl::StatusOr<T> (BucketStore::*call)(const std::string&),
                         const std::string& address) {
    WL_ASSIGN_OR_RETURN(const BucketKey where, ParseBucketAddress(address));
    const absl::Time deadline = SteadyNow() + kCredentialsPatience;
    for (absl::Duration pause = absl::Milliseconds(250);; pause *= 2) {
      absl::StatusOr<T> result = (this->*call)(address);
      if (!api_->AwaitsCredentials()) return result;
      {
        const std::scoped_lock lock(mutex_);
        if (result.ok()) public_buckets_.insert(where.bucket);
        if (public_buckets_.contains(where.bucket)) return result;
      }
      if (!absl::IsPermissionDenied(result.status())) return result;
      if (SteadyNow() + pause > deadline) return DenialAsTransient(result.status());
      absl::SleepFor(pause);
    }
  }

  absl::StatusOr<std::vector<std::string>> Names(const std::string& folder) {
    WL_ASSIGN_OR_RETURN(const BucketKey where, ParseBucketAddress(folder));
    const BucketKey prefix = AsPrefix(where);
    const size_t most = folder.ends_with('/') ? kMaxSiblingNames : kMaxFolderNames;
    std::set<std::string> names;
    bool exists = prefix.key.empty();
    std::string token;
    for (size_t pages = 0; pages < most / kNamesForEachPage; ++pages) {
      WL_ASSIGN_OR_RETURN(KeyPage page, api_->ListPage(prefix, token, kPageKeys));
      for (std::string_view name : page.keys) {
        if (!absl::ConsumePrefix(&name, prefix.key)) continue;
        exists = true;
        // The folder's own marker has no name. Nor has what lies behind two slashes in a row.
        name = name.substr(0, name.find('/'));
        if (!name.empty() && name != "." && name != "..") names.emplace(name);
      }
      if (page.next.empty()) {
        if (!exists) return NoSuchObject(where);
        return std::vector<std::string>(names.begin(), names.end());
      }
      if (names.size() >= most) {
        return Refusal(where.shown, " holds more than ", most,
                       " entries; give the address of the index or the file");
      }
      if (page.next == token) break;
      token = std::move(page.next);
    }
    return EndlessListing(where);
  }

  // Null for a folder.
  absl::StatusOr<ObjectPointer> ObjectOrFolder(const std::string& address) {
    WL_ASSIGN_OR_RETURN(const BucketKey where, ParseBucketAddress(address));
    if (where.key.empty() || where.key.ends_with('/')) {
      WL_ASSIGN_OR_RETURN(const bool filled, HasKeys(where));
      if (filled || where.key.empty()) return nullptr;
      return NoSuchObject(where);
    }
    absl::StatusOr<ObjectPointer> object = api_->Look(where);
    const absl::Status status = object.status();
    // Some tools mark a folder with an empty object of its name. And a user who may read only under
    // a prefix is denied the prefix itself.
    const bool may_be_folder = object.ok()
                                   ? (*object)->facts().size == 0
                                   : absl::IsNotFound(status) || absl::IsPermissionDenied(status);
    if (!may_be_folder) return object;
    const absl::StatusOr<bool> filled = HasKeys(where);
    if (filled.value_or(false)) return nullptr;
    if (filled.ok()) return object;
    if (!absl::IsPermissionDenied(filled.status())) return filled.status();
    if (!absl::IsNotFound(status)) return object;
    return absl::NotFoundError(absl::StrCat(
        where.shown, ": no such object, and no permission to list it as a folder; if it is one, ",
        "give the address of its index or its file"));
  }

  absl::StatusOr<bool> HasKeys(const BucketKey& folder) {
    std::string token;
    for (size_t pages = 0; pages < kMaxSiblingNames / kNamesForEachPage; ++pages) {
      WL_ASSIGN_OR_RETURN(KeyPage page,
                          api_->ListPage(AsPrefix(folder), token, pages == 0 ? 1 : kPageKeys));
      if (!page.keys.empty() || page.next.empty()) return !page.keys.empty();
      token = std::move(page.next);
    }
    return EndlessListing(folder);
  }

  const std::shared_ptr<BucketApi> api_;
  std::mutex mutex_;
  std::set<std::string> public_buckets_;
};

}  // namespace

absl::StatusOr<BucketKey> ParseBucketAddress(std::string_view address) {
  BucketKey where = {.shown = Printable(address)};
  std::string_view key;
  static const StaticPattern form = {R"((?s)\w+://([[:alnum:]][\w.-]{0,254})(?:/(.*))?)",
                                     RE2::Latin1};
  if (!RE2::FullMatch(address, *form, &where.bucket, &key)) {
    return Refusal(where.shown, " does not name a bucket; write ",
                   Printable(address.substr(0, address.find(':'))), "://bucket/key");
  }
  std::vector<std::string_view> parts = absl::StrSplit(key, '/');
  std::erase(parts, ".");
  if (std::erase(parts, "..") > 0) return Refusal(where.shown, ": an address may not have '..'");
  where.key = absl::StrJoin(parts, "/");
  return where;
}

std::unique_ptr<ObjectStore> NewBucketStore(std::shared_ptr<BucketApi> api) {
  return std::make_unique<BucketStore>(std::move(api));
}

absl::Status NoSuchObject(const BucketKey& where) {
  return absl::NotFoundError(where.shown + ": not found: the bucket has no such object or folder");
}

absl::Status NoSuchBucket(const BucketKey& where) {
  return absl::NotFoundError(
      absl::StrCat(where.shown, ": not found: there is no bucket ", Quote(where.bucket)));
}

absl::Status NoPermission(const BucketKey& where, const Credential& used, std::string_view answer) {
  const std::string denied = absl::StrCat(where.shown, ": no permission (", answer, ")");
  if (used.anonymous()) {
    return absl::PermissionDeniedError(absl::StrCat(
        denied, ": it is not public, and no credentials were found",
        used.remark.empty() ? "" : " (" + used.remark + ")", "; see docs/credentials.md"));
  }
  return absl::PermissionDeniedError(
      absl::StrCat(denied, " with ", used.origin,
                   "; a folder needs the right to list, and without that right a missing object "
                   "may look the same"));
}

absl::Status BadCredentials(const BucketKey& where, const Credential& used,
                            std::string_view answer) {
  return absl::PermissionDeniedError(absl::StrCat(where.shown, ": the server does not accept ",
                                                  used.origin, " (", answer,
                                                  "): wrong, revoked or expired credentials"));
}

absl::Status UnexpectedAnswer(const BucketKey& where, int status, std::string_view answer) {
  const std::string message = absl::StrCat(where.shown, ": unexpected answer (", answer,
                                           "); check the address and the endpoint");
  return status >= 300 && status < 500 ? absl::InvalidArgumentError(message)
                                       : absl::UnavailableError(message);
}

absl::Status DenialAsTransient(const absl::Status& status) {
  return absl::IsPermissionDenied(status) ? absl::UnavailableError(status.message()) : status;
}

}  // namespace weightlift
