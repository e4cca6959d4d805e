#include "loader/checkpoint/place.h"

#include <algorithm>
#include <string_view>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "loader/checkpoint/header.h"
#include "loader/checkpoint/messages.h"
#include "loader/checkpoint/names.h"
#include "loader/storage/address.h"

namespace weightlift {
namespace {

absl::Status WithCure(const absl::Status& status, std::string_view if_not_found) {
  if (!absl::IsNotFound(status)) return status;
  return absl::NotFoundError(absl::StrCat(status.message(), if_not_found));
}

// The address of the model that a page of the Hub's web site shows. Empty for any other path.
std::string AddressOfHubPage(std::string_view path) {
  if (!absl::ConsumePrefix(&path, "https://")) absl::ConsumePrefix(&path, "http://");
  absl::ConsumePrefix(&path, "www.");
  if (!absl::ConsumePrefix(&path, "huggingface.co/") && !absl::ConsumePrefix(&path, "hf.co/")) {
    return "";
  }
  const std::vector<std::string_view> parts = absl::StrSplit(path, '/', absl::SkipEmpty());
  const auto view = std::ranges::find_if(parts, [](std::string_view part) {
    return part == "tree" || part == "blob" || part == "resolve";
  });
  const auto names = view - parts.begin();
  if (names < 1 || names > 2 || (view != parts.end() && *view == "resolve")) return "";
  std::string model = absl::StrCat("hf://", absl::StrJoin(parts.begin(), view, "/"));
  if (parts.end() - view < 2) return model;
  return absl::StrCat(model, "@", absl::StrJoin(view + 1, parts.end(), "/"));
}

std::string CureForMissingPath(Storage& storage, const std::string& path) {
  if (IsAddress(path)) return "";
  if (const std::string address = AddressOfHubPage(path); !address.empty()) {
    return absl::StrCat("; for that model on Hugging Face, write ", Printable(address));
  }
  // Python's pathlib drops one slash, and may put the working folder in front.
  for (const std::string_view scheme : {"hf:/", "s3:/", "gs:/", "https:/", "http:/"}) {
    const size_t at = absl::StrCat("/", path).find(absl::StrCat("/", scheme));
    if (at == std::string::npos) continue;
    const std::string address = absl::StrCat(scheme, "/", path.substr(at + scheme.size()));
    return absl::StrCat("; an address needs two slashes, as in ",
                        Printable(WithoutSecrets(address)),
                        ", so pass it as a string and not as a pathlib.Path");
  }
  const size_t slash = path.find('/');
  if (std::ranges::count(path, '/') <= 1 && absl::ascii_isalnum(path[0]) &&
      !absl::StrContains(path, ".safetensors") && !path.ends_with('/') &&
      !storage.Stat(path.substr(0, slash)).ok()) {
    return absl::StrCat("; if this is a Hugging Face model id, write hf://", Printable(path));
  }
  if (path.starts_with('~')) return "; write the home folder in full, as '~' was not expanded";
  return "; check the path, and that the download has finished";
}

bool IsHubRepository(const std::vector<std::string>& listing) {
  const auto has = [&](std::string_view name) { return std::ranges::binary_search(listing, name); };
  const auto is_weights = [](const std::string& name) {
    return ParseWeightsName(name, "").has_value();
  };
  return has("snapshots") && (has("refs") || has("blobs") || listing.size() == 1) &&
         std::ranges::none_of(listing, is_weights);
}

absl::StatusOr<std::string> CurrentSnapshot(Storage& storage, const std::string& repository) {
  const std::string snapshots = JoinPath(repository, "snapshots");
  WL_ASSIGN_OR_RETURN(std::vector<std::string> revisions, storage.List(snapshots));
  std::erase_if(revisions, [](const std::string& name) { return name.starts_with('.'); });
  if (revisions.empty()) {
    return Refusal(Printable(snapshots), " is empty; finish the download with `hf download`");
  }
  const auto ref = OpenWithCure(storage, JoinPath(repository, "refs/main"));
  if (absl::IsNotFound(ref.status())) {
    if (revisions.size() == 1) return JoinPath(snapshots, revisions[0]);
    return Refusal(Printable(repository), " has no refs/main to choose among the snapshots ",
                   QuoteSome(revisions), "; give the folder of one, under snapshots/");
  }
  WL_RETURN_IF_ERROR(ref.status());
  WL_ASSIGN_OR_RETURN(std::string revision,
                      ReadText(**ref, 0, std::min<uint64_t>((*ref)->size(), 256)));
  absl::StripAsciiWhitespace(&revision);
  if (!std::ranges::binary_search(revisions, revision)) {
    return Refusal(Printable((*ref)->path()), " names the snapshot ", Quote(revision),
                   ", which is missing; run `hf download` again, or give the folder of ",
                   QuoteSome(revisions), " under snapshots/");
  }
  return JoinPath(snapshots, revision);
}

absl::StatusOr<Place> FolderPlace(Storage& storage, const std::string& folder) {
  absl::StatusOr<std::vector<std::string>> listing = storage.List(folder);
  if (!listing.ok()) return WithCure(listing.status(), "; check the path");
  return Place{.folder = folder, .listing = *std::move(listing)};
}

}  // namespace

absl::StatusOr<Place> FindPlace(Storage& storage, const std::string& checkpoint) {
  if (checkpoint.empty()) return Refusal("the checkpoint's path is empty; give a file or a folder");
  if (const std::string address = AddressOfHubPage(checkpoint);
      IsAddress(checkpoint) && !address.empty()) {
    return Refusal(Printable(checkpoint), " is a web page; write ", Printable(address));
  }
  std::string path = checkpoint;
  while (path.size() > 1 && path.ends_with('/') && !path.ends_with("://")) path.pop_back();
  const absl::StatusOr<EntryKind> kind = storage.Stat(path);
  if (!kind.ok()) return WithCure(kind.status(), CureForMissingPath(storage, checkpoint));
  if (*kind == EntryKind::kFile) {
    const size_t name = path.rfind('/') + 1;  // 0 without a slash.
    Place place = {.folder = name == 0 ? "." : path.substr(0, name), .file = path.substr(name)};
    place.listing = storage.List(place.folder).value_or(std::vector<std::string>());
    return place;
  }
  WL_ASSIGN_OR_RETURN(Place place, FolderPlace(storage, path));
  if (!IsHubRepository(place.listing)) return place;
  WL_ASSIGN_OR_RETURN(path, CurrentSnapshot(storage, path));
  return FolderPlace(storage, path);
}

absl::StatusOr<std::unique_ptr<File>> OpenWithCure(Storage& storage, const std::string& path) {
  absl::StatusOr<std::unique_ptr<File>> file = storage.Open(path);
  if (file.ok() || IsAddress(path)) return file;
  return WithCure(file.status(),
                  "; the checkpoint is incomplete: finish the download, or copy it again following "
                  "links (cp -L)");
}

}  // namespace weightlift
