#include "loader/checkpoint/no_weights.h"

#include <algorithm>
#include <optional>
#include <ranges>

#include "loader/checkpoint/formats.h"
#include "loader/checkpoint/messages.h"
#include "loader/checkpoint/names.h"

namespace weightlift {
namespace {

constexpr size_t kMostEntriesProbed = 256;

bool HasWeights(const std::vector<std::string>& listing) {
  return std::ranges::any_of(
      listing, [](const std::string& name) { return ParseWeightsName(name, "").has_value(); });
}

// Trainers leave these beside weights of any format.
bool IsTrainingState(std::string_view name) {
  return std::ranges::any_of(std::initializer_list<std::string_view>{"training_args", "optimizer",
                                                                     "scheduler", "rng_state"},
                             [&](std::string_view prefix) { return name.starts_with(prefix); });
}

// "'NAME' is WHAT; CURE", for the first name of another format.
std::optional<std::string> ExplainListing(const std::vector<std::string>& listing,
                                          std::string_view prefix) {
  for (const std::string& name : listing) {
    if (name.starts_with('.') || IsTrainingState(name)) continue;
    if (const std::optional<std::string> what = ExplainName(name)) {
      return absl::StrCat(Quote(absl::StrCat(prefix, name)), " is, or is part of, ", *what);
    }
  }
  return std::nullopt;
}

// Empty for what is hidden, no folder or unreadable, none of which helps to explain anything.
std::vector<std::string> ListWithin(Storage& storage, const Place& place, std::string_view name) {
  if (name.starts_with('.')) return {};
  return storage.List(JoinPath(place.folder, name)).value_or(std::vector<std::string>());
}

bool HasUnfinishedDownload(Storage& storage, const Place& place) {
  for (const std::string_view folder : {".", "../../blobs", ".cache/huggingface/download"}) {
    const auto listing = storage.List(JoinPath(place.folder, folder));
    if (listing.ok() && std::ranges::any_of(*listing, [](const std::string& name) {
          return DownloadTarget(name).has_value();
        })) {
      return true;
    }
  }
  return false;
}

}  // namespace

std::vector<std::string> SubfoldersWithWeights(Storage& storage, const Place& place) {
  std::vector<std::string> found;
  for (const std::string& name : place.listing | std::views::take(kMostEntriesProbed)) {
    if (name.starts_with("models--") || HasWeights(ListWithin(storage, place, name))) {
      found.push_back(name);
    }
  }
  return found;
}

absl::Status RefuseFolderWithoutWeights(Storage& storage, const Place& place) {
  const auto refuse = [&](const auto&... parts) {
    return absl::NotFoundError(
        absl::StrCat(Printable(place.folder), " holds no safetensors files", parts...));
  };
  if (const auto subfolders = SubfoldersWithWeights(storage, place); !subfolders.empty()) {
    const bool pipeline = std::ranges::binary_search(place.listing, "model_index.json");
    return refuse(pipeline ? ": it is a diffusers pipeline, with weights in "
                           : " itself, but there are weights in ",
                  QuoteSome(subfolders, 12), "; give one subfolder, such as ",
                  Printable(JoinPath(place.folder, subfolders[0])));
  }
  if (HasUnfinishedDownload(storage, place)) {
    return refuse(": its download is incomplete; let it finish, or run it again");
  }
  if (const auto other = ExplainListing(place.listing, "")) return refuse(": ", *other);
  for (const std::string& name : place.listing | std::views::take(kMostEntriesProbed)) {
    if (const auto other = ExplainListing(ListWithin(storage, place, name), name + "/")) {
      return refuse(": ", *other);
    }
  }
  return refuse(place.listing.empty() ? ": it is empty" : ", only ", QuoteSome(place.listing),
                "; check the path, and that the weights were downloaded");
}

}  // namespace weightlift
