#include "loader/checkpoint/selection.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/log/check.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "base/parallel.h"
#include "base/status.h"
#include "loader/checkpoint/config.h"
#include "loader/checkpoint/messages.h"
#include "loader/checkpoint/names.h"
#include "loader/checkpoint/no_weights.h"
#include "loader/checkpoint/place.h"
#include "loader/storage/address.h"

namespace weightlift {
namespace {

// An index, a lone file, or the files of one numbered series. Never empty.
using Set = std::vector<WeightsName>;

std::vector<std::string> FirstNames(const std::vector<Set>& sets) {
  std::vector<std::string> names;
  names.reserve(sets.size());
  for (const Set& set : sets) names.push_back(set[0].name);
  return names;
}

std::vector<Set> GroupIntoSets(const std::vector<WeightsName>& names) {
  std::vector<Set> sets;
  absl::flat_hash_map<std::string, size_t> positions;
  for (const WeightsName& name : names) {
    const auto [known, is_new] = positions.try_emplace(name.SetKey(), sets.size());
    (is_new ? sets.emplace_back() : sets[known->second]).push_back(name);
  }
  return sets;
}

// One run of SelectFiles.
class Selector {
 public:
  Selector(Storage& storage, Place place, std::string_view variant)
      : storage_(storage), place_(std::move(place)), variant_(variant) {
    selection_.folder = place_.folder;
    // A file that is still arriving counts, so that it is missed rather than overlooked.
    std::set<std::string_view> seen;
    for (const std::string& entry : place_.listing) {
      const std::string_view name = DownloadTarget(entry).value_or(entry);
      if (!seen.insert(name).second) continue;
      if (auto parsed = ParseWeightsName(name, variant_)) names_.push_back(*std::move(parsed));
    }
  }

  absl::StatusOr<Selection> Select() && {
    WL_RETURN_IF_ERROR(place_.file.empty() ? TakeFolder() : TakeNamedFile(place_.file));
    WL_RETURN_IF_ERROR(CheckDownloadsFinished());
    return std::move(selection_);
  }

 private:
  std::string Folder() const { return Printable(place_.folder); }
  bool IsListed(std::string_view name) const {
    return std::ranges::binary_search(place_.listing, name);
  }
  template <typename... Parts>
  void Warn(const Parts&... parts) {
    selection_.warnings.push_back(absl::StrCat(parts...));
  }

  bool Exists(const std::string& name) const {
    return IsListed(name) ||
           !absl::IsNotFound(storage_.Stat(JoinPath(place_.folder, name)).status());
  }

  absl::Status TakeNamedFile(const std::string& file) {
    const std::string path = Printable(JoinPath(place_.folder, file));
    const std::optional<WeightsName> name = ParseWeightsName(file, variant_);
    if (!variant_.empty() && (!name || name->variant != variant_)) {
      return Refusal(path, " is not of the variant ", Quote(variant_),
                     "; give its folder to choose by variant, or leave out --variant");
    }
    if (file.ends_with(".json")) {
      WL_ASSIGN_OR_RETURN(Index index, ReadIndex(storage_, JoinPath(place_.folder, file)));
      return TakeIndex(std::move(index));
    }
    selection_.files = {file};
    if (!name) return absl::OkStatus();
    const auto other_rank = [&](const WeightsName& other) {
      return other.rank != name->rank && other.SetKey() == name->SetKey();
    };
    if (std::ranges::any_of(names_, other_rank)) {
      return Refusal(path, " holds one rank's pieces of a sharded torch save; give its folder");
    }
    if (name->parts > 1U) {
      Warn(path, " is one shard of ", *name->parts,
           ", and only its tensors are loaded; give its folder for the whole checkpoint");
    }
    return absl::OkStatus();
  }

  absl::Status TakeFolder() {
    if (!IsListed("config.json")) return TakeByNames();
    // At an address, the config is fetched while the index is.
    absl::Status by_names;
    absl::StatusOr<std::optional<std::string>> read;
    CHECK_OK(ParallelFor(2, IsAddress(place_.folder) ? 2 : 1, [&](size_t job) {
      if (job == 0) by_names = TakeByNames();
      if (job == 1) read = ConfiguredWeights(storage_, place_.folder);
      return absl::OkStatus();
    }));
    if (!by_names.ok() && !IsRefusal(by_names)) return by_names;
    WL_ASSIGN_OR_RETURN(const std::optional<std::string> configured, std::move(read));
    if (!configured) return by_names;
    if (!variant_.empty()) {
      const std::optional<WeightsName> name = ParseWeightsName(*configured, variant_);
      if (!name || name->variant != variant_) return by_names;
    }
    if (!Exists(*configured)) {
      return absl::NotFoundError(absl::StrCat(
          Printable(JoinPath(place_.folder, "config.json")), " gives ", kWeightsKey, " as ",
          Quote(*configured),
          ", which is missing; finish the download or copy, or give the path of a file or index"));
    }
    selection_ = {.folder = place_.folder};
    return TakeNamedFile(*configured);
  }

  absl::Status TakeByNames() {
    if (names_.empty()) return RefuseFolderWithoutWeights(storage_, place_);
    std::vector<WeightsName> candidates = names_;
    std::erase_if(candidates, [&](const WeightsName& name) { return name.variant != variant_; });
    // An adapter is no stand-in for weights that are there only as another variant.
    const auto accessory = [](const WeightsName& name) {
      return StandingOf(name.stem) == Standing::kAccessory;
    };
    if (candidates.empty() || (variant_.empty() && std::ranges::all_of(candidates, accessory) &&
                               !std::ranges::all_of(names_, accessory))) {
      return RefuseVariant();
    }
    // First, so that an optimiser's index does not outrank the model's one file.
    if (!std::ranges::all_of(candidates, accessory)) std::erase_if(candidates, accessory);
    if (std::ranges::any_of(candidates, &WeightsName::is_index)) {
      std::erase_if(candidates, [](const WeightsName& name) { return !name.is_index; });
    }
    std::vector<Set> sets = GroupIntoSets(candidates);
    const auto standing = [](const Set& set) { return StandingOf(set[0].stem); };
    const Standing best = standing(*std::ranges::min_element(sets, {}, standing));
    std::erase_if(sets, [&](const Set& set) { return standing(set) != best; });
    if (sets.size() == 1 && sets[0][0].is_index) return TakeIndexOrSingleFile(sets[0][0]);
    if (sets[0][0].parts.has_value() && std::ranges::any_of(place_.listing, IsJournal)) {
      return Refusal(Folder(),
                     " holds shards and no index, from a save that has not finished; wait for it, "
                     "or save again");
    }
    WL_RETURN_IF_ERROR(TakeSets(sets, best));
    WarnOfLeftOut();
    return absl::OkStatus();
  }

  // A save in one file and a save in shards do not overwrite each other, so either may be the
  // newer.
  absl::Status TakeIndexOrSingleFile(const WeightsName& name) {
    WL_ASSIGN_OR_RETURN(Index index, ReadIndex(storage_, JoinPath(place_.folder, name.name)));
    const auto indexed = [&](const WeightsName& other) {
      return std::ranges::binary_search(index.files, other.name);
    };
    // transformers takes model.safetensors whatever lies beside it.
    const auto single = std::ranges::find_if(names_, [&](const WeightsName& other) {
      return !other.is_index && !other.part && other.variant == variant_ &&
             (other.stem == name.stem || other.stem == "model") && !indexed(other);
    });
    if (single == names_.end()) {
      WL_RETURN_IF_ERROR(TakeIndex(std::move(index)));
      WarnOfLeftOut();
      return absl::OkStatus();
    }
    // A save of ours that replaces a single file takes effect when it removes that.
    const bool unfinished = index.files[0].starts_with(kSavePrefix);
    if (!unfinished &&
        (std::ranges::any_of(names_, indexed) ||
         std::ranges::any_of(index.files, [&](const std::string& file) { return Exists(file); }))) {
      return Refusal(Folder(), " holds both ", Quote(single->name), " and shards of ",
                     Quote(name.name),
                     ", and one may be left from an earlier save; give the path of the one to "
                     "load, or remove the other");
    }
    if (!unfinished)
      Warn(Printable(index.path), " is ignored, as all of its files are gone; remove it");
    std::erase_if(names_, [&](const WeightsName& other) { return other.name == name.name; });
    return TakeByNames();
  }

  absl::Status TakeSets(const std::vector<Set>& sets, Standing standing) {
    if (sets[0][0].is_index) {
      return Refusal(Folder(), " holds several indexes: ", QuoteSome(FirstNames(sets)),
                     "; give the path of one");
    }
    if (sets.size() > 1) {
      const auto counted = [](const Set& set) { return set[0].parts.has_value(); };
      if (standing != Standing::kUnknown || std::ranges::any_of(sets, counted)) {
        return RefuseSeveral(sets);
      }
      Warn(Folder(), " has no index, so ", QuoteSome(FirstNames(sets)),
           " are loaded as one checkpoint; give the path of one file if they are unrelated");
    }
    for (const Set& set : sets) {
      WL_RETURN_IF_ERROR(CheckSeries(set));
      for (const WeightsName& name : set) selection_.files.push_back(name.name);
    }
    return absl::OkStatus();
  }

  absl::Status RefuseSeveral(const std::vector<Set>& sets) const {
    return Refusal(Folder(), " holds several sets of weights and no index: those of ",
                   QuoteSome(FirstNames(sets)),
                   "; give the path of one file, or move the unwanted set away");
  }

  absl::Status RefuseVariant() const {
    std::set<std::string> unique;
    for (const WeightsName& name : names_) unique.insert(name.variant);
    const bool plain = unique.erase("") > 0 && !variant_.empty();
    const std::vector<std::string> variants(unique.begin(), unique.end());
    const std::string lacks = absl::StrCat(
        Folder(), " has no ", variant_.empty() ? "plain weights" : "variant " + Quote(variant_));
    if (variants.empty()) {
      return absl::NotFoundError(lacks + ", only plain weights; leave out --variant");
    }
    return absl::NotFoundError(absl::StrCat(
        lacks, "; choose among its variants ", QuoteSome(variants, 12), ", as with --variant ",
        Printable(variants[0]), plain ? ", or leave that out for the plain weights" : ""));
  }

  absl::Status CheckSeries(const Set& set) {
    const WeightsName& first = set[0];
    if (!first.part) return absl::OkStatus();
    if (!first.parts && set.size() == 1) {
      if (IsNumberedLikeAShard(first)) {
        selection_.doubt = absl::StrCat(Quote(first.name), " is named as a shard, with no count");
      } else if (first.part > 1U && StandingOf(first.stem) == Standing::kMain) {
        Warn(Folder(), " holds only ", Quote(first.name),
             "; if that is a shard, others are missing");
      }
      return absl::OkStatus();
    }
    std::set<uint32_t> present;
    for (const WeightsName& name : set) present.insert(name.part.value_or(0));
    // Most series count from 1. One that counts from 0 ends at N - 1 or at N.
    const bool from_zero = present.contains(0);
    const uint32_t declared = first.parts.value_or(0);
    const uint32_t last =
        std::max(*present.rbegin(), from_zero && declared > 0 ? declared - 1 : declared);
    const uint32_t absent = last + (from_zero ? 1 : 0) - present.size();
    if (absent == 0) {
      if (!first.parts) {
        selection_.doubt = absl::StrCat("the series of ", Quote(first.name), " gives no count");
      } else if (last < declared) {
        selection_.doubt = absl::StrCat("a series that starts with ", Quote(first.name),
                                        " may go on to ", Quote(NameOfPart(first, declared)));
      }
      return absl::OkStatus();
    }
    // Torch omits a part with no tensors.
    if (first.rank) {
      selection_.doubt = "a part is absent on every rank";
      return absl::OkStatus();
    }
    if (!first.parts && absent > present.size()) {
      return RefuseSeveral({{first}, {set[1]}});  // Steps or versions rather than shards.
    }
    uint32_t part = 1;
    while (present.contains(part)) ++part;
    const std::string lacks =
        absl::StrCat(Folder(), " is missing the shard ", Quote(NameOfPart(first, part)),
                     absent > 1 ? absl::StrCat(" and ", absent - 1, " more") : "");
    return absl::NotFoundError(absl::StrCat(
        lacks, "; finish the download or copy, or give the path of one file to load only that"));
  }

  absl::Status TakeIndex(Index index) {
    std::vector<std::string> missing;
    for (const std::string& file : index.files) {
      if (!Exists(file)) missing.push_back(file);
    }
    if (!missing.empty()) {
      return absl::NotFoundError(
          absl::StrCat(Printable(index.path), " names ", Count(missing.size(), "missing file"),
                       ": ", QuoteSome(missing),
                       "; the checkpoint is incomplete, so finish the download or copy (or "
                       "remove the index, if it is left from another save)"));
    }
    if (!index.record.problem.empty()) {
      Warn("the hashes in ", Printable(index.path), " are not used: ", index.record.problem);
    }
    selection_.files = index.files;
    AddOtherRanks();
    selection_.index = std::move(index);
    return absl::OkStatus();
  }

  // An index names one file a tensor, so it can leave out ranks that hold pieces of its tensors.
  void AddOtherRanks() {
    const absl::flat_hash_set<std::string> taken(selection_.files.begin(), selection_.files.end());
    const auto is_taken = [&](const WeightsName& name) { return taken.contains(name.name); };
    std::vector<WeightsName> ranked = names_;
    std::erase_if(ranked, [](const WeightsName& name) { return !name.rank; });
    for (const Set& set : GroupIntoSets(ranked)) {
      if (std::ranges::none_of(set, is_taken)) continue;
      for (const WeightsName& name : set) {
        if (!is_taken(name)) selection_.files.push_back(name.name);
      }
    }
  }

  void WarnOfLeftOut() {
    const absl::flat_hash_set<std::string> taken(selection_.files.begin(), selection_.files.end());
    std::vector<std::string> left;
    for (const WeightsName& name : names_) {
      if (name.variant == variant_ && !name.is_index && !taken.contains(name.name)) {
        left.push_back(name.name);
      }
    }
    if (!left.empty()) {
      Warn(Folder(), " also holds ", QuoteSome(left), ", left out as not part of ",
           selection_.index ? "the index" : "the set of " + Quote(selection_.files[0]),
           "; give the path of a file or an index to load other weights");
    }
    if (!IsListed("model_index.json")) return;
    if (const auto components = SubfoldersWithWeights(storage_, place_); !components.empty()) {
      Warn(Folder(), " is a diffusers pipeline, whose components in ", QuoteSome(components, 12),
           " are left out; give a subfolder to load one");
    }
  }

  absl::Status CheckDownloadsFinished() const {
    const absl::flat_hash_set<std::string> taken(selection_.files.begin(), selection_.files.end());
    for (const std::string& entry : place_.listing) {
      const std::optional<std::string_view> target = DownloadTarget(entry);
      if (!target || !taken.contains(*target)) continue;
      // aria2 fills the file in place, at its full size, and keeps this one until it is done.
      if (!IsListed(*target) || entry.ends_with(".aria2")) {
        return Refusal(Printable(JoinPath(place_.folder, *target)), " is incomplete, as ",
                       Quote(entry), " shows; let the download finish, or run it again");
      }
    }
    return absl::OkStatus();
  }

  Storage& storage_;
  const Place place_;
  const std::string_view variant_;
  std::vector<WeightsName> names_;
  Selection selection_;
};

}  // namespace

absl::StatusOr<Selection> SelectFiles(Storage& storage, const std::string& checkpoint,
                                      std::string_view variant) {
  WL_ASSIGN_OR_RETURN(Place place, FindPlace(storage, checkpoint));
  return Selector(storage, std::move(place), variant).Select();
}

}  // namespace weightlift
