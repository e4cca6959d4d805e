#include "loader/storage/hub/catalogue.h"

#include <algorithm>
#include <optional>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "loader/checkpoint/names.h"

namespace weightlift {
namespace {

constexpr size_t kRememberedCommits = 16;
// How long IsComplete's answer is reused, so that opening each file does not check all the others.
constexpr std::chrono::seconds kCacheStaysFor(2);

std::string AsFolder(const std::string& path) { return path.empty() ? path : path + "/"; }

// Whether a folder's names would show it if part of its checkpoint were missing.
bool ShowGaps(const std::set<std::string>& names) {
  bool has_weights = false;
  for (const std::string& name : names) {
    const std::optional<WeightsName> weights = ParseWeightsName(name, "");
    if (!weights) continue;
    has_weights = true;
    const bool whole = !weights->part && StandingOf(weights->stem) <= Standing::kConsolidated;
    if (weights->is_index || whole || (weights->parts && !weights->rank)) return true;
  }
  return !has_weights;
}

}  // namespace

const HubSettings& HubCatalogue::settings() {
  std::call_once(settings_once_,
                 [&] { settings_ = HubSettings::From(Variables::OfThisProcess()); });
  return settings_;
}

absl::Status HubCatalogue::NotCached(const std::string& address, std::string_view how) {
  return absl::NotFoundError(absl::StrCat(Printable(address), " ", how, " the cache at ",
                                          Quote(settings().cache),
                                          ", and HF_HUB_OFFLINE is on; turn that off, and keep it "
                                          "with `weightlift fetch` or `hf download`"));
}

absl::StatusOr<HubAddress> HubCatalogue::ResolveVersion(const std::string& address) {
  WL_ASSIGN_OR_RETURN(HubAddress parsed, ParseHubAddress(address));
  if (parsed.resolved()) return parsed;
  if (settings().offline) {
    const std::optional<std::string> commit = HubCache(settings().cache, parsed).Commit();
    if (!commit) return NotCached(address, "is not in");
    parsed.revision = *commit;
    return parsed;
  }
  const absl::StatusOr<std::string> commit = HubApi(settings()).Resolve(parsed);
  if (!commit.ok()) return Annotate(commit.status(), Printable(address));
  parsed.revision = *commit;
  return parsed;
}

std::shared_ptr<HubCatalogue::Commit> HubCatalogue::Remembered(const HubAddress& address) {
  const std::string key = absl::StrCat(address.model, "@", address.revision);
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find(commits_, key, [](const auto& c) { return c.first; });
  if (found != commits_.end()) {
    commits_.splice(commits_.begin(), commits_, found);
  } else {
    commits_.emplace_front(key, std::make_shared<Commit>());
    if (commits_.size() > kRememberedCommits) commits_.pop_back();
  }
  return commits_.front().second;
}

absl::Status HubCatalogue::ListCommit(Entry& entry) {
  Commit& commit = *entry.commit;
  const HubCache cache(settings().cache, entry.address);
  // Held throughout, so that files opened at once cost one listing.
  const std::scoped_lock lock(commit.mutex);
  if (commit.files == nullptr) {
    std::optional<HubFiles> files = cache.Listing();
    if (!files && settings().offline) {
      entry.files = std::make_shared<HubFiles>(cache.Fetched());
      entry.only_fetched = true;
      return absl::OkStatus();
    }
    if (!files) {
      WL_ASSIGN_OR_RETURN(files, HubApi(settings()).ListCommit(entry.address));
    }
    commit.files = std::make_shared<HubFiles>(*std::move(files));
  }
  entry.files = commit.files;
  return absl::OkStatus();
}

absl::StatusOr<HubCatalogue::Entry> HubCatalogue::Look(const std::string& address) {
  Entry entry;
  WL_ASSIGN_OR_RETURN(entry.address, ResolveVersion(address));
  entry.commit = Remembered(entry.address);
  WL_RETURN_IF_ERROR(Annotate(ListCommit(entry), Printable(address)));
  const std::string& path = entry.address.path;
  if (const auto file = entry.files->find(path); file != entry.files->end()) {
    entry.kind = EntryKind::kFile;
    entry.file = file->second;
    return entry;
  }
  const auto inside = entry.files->lower_bound(AsFolder(path));
  if (inside != entry.files->end() && inside->first.starts_with(AsFolder(path))) return entry;
  if (entry.only_fetched) return NotCached(address, "is not in");
  if (path.empty()) return entry;
  return absl::NotFoundError(absl::StrCat(
      Printable(address), " does not exist: the model has no such file or folder at that commit"));
}

absl::StatusOr<HubCatalogue::Entry> HubCatalogue::LookForFile(const std::string& address) {
  WL_ASSIGN_OR_RETURN(Entry entry, Look(address));
  if (entry.kind == EntryKind::kFile) return entry;
  return absl::InvalidArgumentError(absl::StrCat(Printable(address), " is a folder, not a file"));
}

absl::StatusOr<EntryKind> HubCatalogue::Stat(const std::string& address) {
  WL_ASSIGN_OR_RETURN(const Entry entry, Look(address));
  return entry.kind;
}

absl::StatusOr<std::vector<std::string>> HubCatalogue::List(const std::string& folder) {
  WL_ASSIGN_OR_RETURN(const Entry entry, Look(folder));
  if (entry.kind == EntryKind::kFile) {
    return absl::NotFoundError(absl::StrCat(Printable(folder), " is a file, not a folder"));
  }
  const std::string prefix = AsFolder(entry.address.path);
  std::set<std::string> names;
  for (auto file = entry.files->lower_bound(prefix);
       file != entry.files->end() && file->first.starts_with(prefix); ++file) {
    const std::string rest = file->first.substr(prefix.size());
    names.insert(rest.substr(0, rest.find('/')));
  }
  if (entry.only_fetched && !ShowGaps(names)) {
    return absl::FailedPreconditionError(
        absl::StrCat("the cache does not tell whether it has all weights of ", Printable(folder),
                     ", and HF_HUB_OFFLINE is on; turn that off, or give the address of one file"));
  }
  return std::vector(names.begin(), names.end());
}

absl::StatusOr<std::shared_ptr<const RemoteObject>> HubCatalogue::Find(const std::string& address) {
  WL_ASSIGN_OR_RETURN(const Entry entry, LookForFile(address));
  if (settings().offline) return NotCached(address, "is not in");
  return HubApi(settings()).NewObject(entry.address, entry.file.size);
}

bool HubCatalogue::IsComplete(const Entry& entry) {
  Commit& commit = *entry.commit;
  const HubCache cache(settings().cache, entry.address);
  const std::scoped_lock lock(commit.mutex);
  if (std::chrono::steady_clock::now() < commit.complete_until) return commit.complete;
  commit.complete = std::ranges::all_of(*entry.files, [&](const auto& file) {
    const auto& [path, listed] = file;
    const auto weights = ParseWeightsName(path.substr(path.rfind('/') + 1), "");
    return !weights || weights->is_index || !cache.CopyOf(path, listed).empty();
  });
  commit.complete_until = std::chrono::steady_clock::now() + kCacheStaysFor;
  return commit.complete;
}

absl::StatusOr<HubCatalogue::Copy> HubCatalogue::FindCopy(const std::string& address) {
  WL_ASSIGN_OR_RETURN(const Entry entry, LookForFile(address));
  const HubCache cache(settings().cache, entry.address);
  if (std::string path = cache.CopyOf(entry.address.path, entry.file); !path.empty()) {
    return Copy{.path = std::move(path),
                .size = entry.file.size,
                .commit = entry.address.revision,
                .hash = entry.file.hash,
                .complete = settings().offline || IsComplete(entry)};
  }
  if (!settings().offline) return Copy();
  const std::optional<uint64_t> size = cache.SizeOf(entry.address.path);
  if (!size) return NotCached(address, "is not in");
  return NotCached(address, absl::StrCat("has ", entry.file.size, " bytes, but ", *size, " in"));
}

PublishedHash HubCatalogue::HashOf(const std::string& address) {
  const absl::StatusOr<Entry> entry = LookForFile(address);
  return entry.ok() ? entry->file.hash : PublishedHash();
}

absl::StatusOr<CachePlace> HubCatalogue::PlaceInCache(const std::string& address) {
  WL_ASSIGN_OR_RETURN(const Entry entry, LookForFile(address));
  if (settings().cache.empty()) {
    return absl::FailedPreconditionError("there is no home folder; set HF_HUB_CACHE");
  }
  if (entry.file.hash.empty()) {
    return absl::FailedPreconditionError(absl::StrCat(
        Printable(address), " cannot be cached, as the Hub's listing gives no hash to name it by"));
  }
  return HubCache(settings().cache, entry.address).PlaceOf(entry.address.path, entry.file.hash);
}

absl::Status HubCatalogue::NoteFetched(const std::string& named, const std::string& resolved,
                                       bool replace) {
  WL_ASSIGN_OR_RETURN(const HubAddress revision, ParseHubAddress(named));
  WL_ASSIGN_OR_RETURN(const HubAddress commit, ParseHubAddress(resolved));
  const HubCache cache(settings().cache, revision);
  if (revision.resolved() || (!replace && cache.Commit().has_value())) return absl::OkStatus();
  return cache.SetCommit(commit.revision);
}

}  // namespace weightlift
