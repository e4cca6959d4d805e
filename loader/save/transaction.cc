// A journal has a line for each weight file that would be left over: "-NAME" if its save has taken
// effect, and "+NAME" if it has not. What an index names is never a leftover.
#include "loader/save/transaction.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/json_tree.h"
#include "base/static_pattern.h"
#include "base/status.h"
#include "loader/checkpoint/config.h"
#include "loader/checkpoint/header.h"
#include "loader/checkpoint/index.h"
#include "loader/checkpoint/messages.h"
#include "loader/checkpoint/names.h"

namespace weightlift {
namespace {

constexpr const char* kIndexName = "model.safetensors.index.json";
constexpr const char* kSingleName = "model.safetensors";

constexpr StaticPattern kShardName = {R"(model-\d{5}-of-\d{5}\.safetensors)"};

bool IsPlainWeightsName(std::string_view name) {
  return name.ends_with(".safetensors") && name.find('/') == std::string_view::npos;
}

bool Lists(const std::vector<std::string>& listing, std::string_view name) {
  return std::ranges::binary_search(listing, name);
}

// What makes a config name an index, for transformers and for us. It follows the first brace.
std::string PointerTo(std::string_view index) {
  return absl::StrCat(JsonString(kWeightsKey), ": ", JsonString(index), ",");
}

}  // namespace

std::string Transaction::Temporary(std::string_view suffix) const {
  return absl::StrCat(kSavePrefix, options_.id, suffix);
}

std::string Transaction::journal() const { return Temporary(kJournalSuffix); }

absl::Status Transaction::Put(const std::string& name, const std::string& contents) {
  return options_.folder.Put(name, contents, Temporary(".tmp"));
}

absl::StatusOr<std::string> Transaction::Read(const std::string& name) const {
  WL_ASSIGN_OR_RETURN(const std::unique_ptr<File> file,
                      options_.storage.Open(JoinPath(options_.path, name)));
  return ReadText(*file, 0, file->size());
}

absl::Status Transaction::AddIndex(const std::string& name, State& state) const {
  if (!Lists(state.listing, name)) return absl::OkStatus();
  state.indexed.insert(name);
  const absl::StatusOr<Index> index = ReadIndex(options_.storage, JoinPath(options_.path, name));
  // A malformed index names nothing, and can be replaced.
  if (!index.ok())
    return absl::IsInvalidArgument(index.status()) ? absl::OkStatus() : index.status();
  state.indexed.insert(index->files.begin(), index->files.end());
  state.ids.insert(index->record.id);
  if (name == state.configured ||
      (state.configured.empty() && !Lists(state.listing, kSingleName))) {
    state.current_id = index->record.id;
  }
  return absl::OkStatus();
}

absl::StatusOr<Transaction::State> Transaction::Inspect() const {
  absl::StatusOr<std::vector<std::string>> listing = options_.storage.List(options_.path);
  if (absl::IsNotFound(listing.status())) return State();
  State state;
  WL_ASSIGN_OR_RETURN(state.listing, std::move(listing));
  if (Lists(state.listing, kConfigName)) {
    WL_ASSIGN_OR_RETURN(state.config, Read(kConfigName));
    state.configured = ParseJsonTree(state.config).value_or(JsonTree())[kWeightsKey].text;
  }
  WL_RETURN_IF_ERROR(AddIndex(kIndexName, state));
  if (state.configured.starts_with(kSavePrefix))
    WL_RETURN_IF_ERROR(AddIndex(state.configured, state));
  return state;
}

absl::Status Transaction::ClearLeftovers(const State& state) {
  std::set<std::string> leftovers;
  std::vector<std::string> journals;
  for (const std::string& name : state.listing) {
    if (!name.starts_with(kSavePrefix)) continue;
    if (!IsJournal(name)) {
      leftovers.insert(name);
      continue;
    }
    journals.push_back(name);
    const std::string id(absl::StripSuffix(absl::StripPrefix(name, kSavePrefix), kJournalSuffix));
    WL_ASSIGN_OR_RETURN(const std::string lines, Read(name));
    for (std::string_view line : absl::StrSplit(lines, '\n')) {
      if (absl::ConsumePrefix(&line, state.ids.contains(id) ? "-" : "+") &&
          IsPlainWeightsName(line))
        leftovers.emplace(line);
    }
  }
  for (const std::string& name : leftovers) {
    if (!state.indexed.contains(name) && name != kSingleName)
      WL_RETURN_IF_ERROR(options_.folder.Remove(name));
  }
  for (const std::string& name : journals) WL_RETURN_IF_ERROR(options_.folder.Remove(name));
  return absl::OkStatus();
}

absl::Status Transaction::SortCompanions(const State& state) {
  if (state.configured.starts_with(kSavePrefix)) {
    options_.companions.try_emplace(
        kConfigName, absl::StrReplaceAll(state.config, {{PointerTo(state.configured), ""}}));
  } else if (!state.configured.empty() && !options_.companions.contains(kConfigName)) {
    return Refusal(
        Printable(JoinPath(options_.path, kConfigName)), " gives ", kWeightsKey, " as ",
        Quote(state.configured),
        ", so no loader would find this save; remove that key, or save to another folder");
  }
  for (const auto& [name, contents] : options_.companions) {
    if (!Lists(state.listing, name)) {
      absent_[name] = contents;
      continue;
    }
    WL_ASSIGN_OR_RETURN(const std::string found, Read(name));
    if (found != contents) differing_[name] = contents;
  }
  return absl::OkStatus();
}

absl::Status Transaction::Begin() {
  WL_RETURN_IF_ERROR(options_.folder.Lock());
  WL_ASSIGN_OR_RETURN(State state, Inspect());
  if (std::ranges::any_of(state.listing,
                          [](std::string_view name) { return name.starts_with(kSavePrefix); })) {
    WL_RETURN_IF_ERROR(ClearLeftovers(state));
    WL_ASSIGN_OR_RETURN(state, Inspect());
  }
  taken_ = {state.listing.begin(), state.listing.end()};
  for (const std::string& name : state.listing) {
    const bool indexed =
        state.indexed.contains(name) && (IsPlainWeightsName(name) || name.starts_with(kSavePrefix));
    if (indexed || name == kSingleName || RE2::FullMatch(name, *kShardName))
      old_files_.insert(name);
  }
  WL_RETURN_IF_ERROR(SortCompanions(state));
  const bool has_checkpoint = !old_files_.empty() || !state.indexed.empty();
  if (!options_.overwrite && (has_checkpoint || !differing_.empty())) {
    return absl::AlreadyExistsError(
        absl::StrCat(Printable(options_.path), " already holds ",
                     has_checkpoint ? "a checkpoint" : "another " + differing_.begin()->first,
                     "; pass overwrite=True to replace it"));
  }
  has_begun_ = true;
  WL_RETURN_IF_ERROR(Put(journal(), "\n"));
  can_link_ = options_.folder.Link(journal(), Temporary(".link")).ok();
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> Transaction::NameFiles(size_t count) {
  const auto series = [count](const std::string& stem) {
    std::vector<std::string> names;
    for (size_t i = 1; i <= count; ++i)
      names.push_back(absl::StrFormat("%s-%05d-of-%05d.safetensors", stem, i, count));
    return names;
  };
  names_ = usual_names_ = series("model");
  if (can_link_) {
    names_ = series(Temporary(""));
  } else if (std::ranges::any_of(names_,
                                 [&](const std::string& name) { return taken_.contains(name); })) {
    names_ = usual_names_ = series("model-" + options_.id);
  }
  std::string lines;
  for (const std::string& name : names_) absl::StrAppend(&lines, "+", name, "\n");
  for (const std::string& name : usual_names_) absl::StrAppend(&lines, "-", name, "\n");
  for (const std::string& name : old_files_) absl::StrAppend(&lines, "-", name, "\n");
  WL_RETURN_IF_ERROR(Put(journal(), lines));
  return names_;
}

// The config and the index cannot change together, so a config that changes names an index of its
// own.
absl::Status Transaction::TakeEffect(const std::string& index) {
  for (const auto& [name, contents] : absent_) WL_RETURN_IF_ERROR(Put(name, contents));
  if (const auto config = differing_.find(kConfigName); config != differing_.end()) {
    const std::string own_index = Temporary(".safetensors.index.json");
    WL_RETURN_IF_ERROR(Put(own_index, index));
    WL_RETURN_IF_ERROR(Put(
        kConfigName,
        std::string(config->second).insert(config->second.find('{') + 1, PointerTo(own_index))));
  }
  WL_RETURN_IF_ERROR(Put(kIndexName, index));
  if (old_files_.erase(kSingleName) > 0) WL_RETURN_IF_ERROR(options_.folder.Remove(kSingleName));
  for (const auto& [name, contents] : differing_) WL_RETURN_IF_ERROR(Put(name, contents));
  return absl::OkStatus();
}

absl::Status Transaction::Tidy(
    absl::FunctionRef<std::string(std::span<const std::string>)> index_of) {
  for (const std::string& name : old_files_) WL_RETURN_IF_ERROR(options_.folder.Remove(name));
  if (names_ != usual_names_) {
    for (size_t i = 0; i < names_.size(); ++i)
      WL_RETURN_IF_ERROR(options_.folder.Link(names_[i], usual_names_[i]));
    WL_RETURN_IF_ERROR(Put(kIndexName, index_of(usual_names_)));
    names_ = usual_names_;
  }
  WL_ASSIGN_OR_RETURN(const State state, Inspect());
  return ClearLeftovers(state);
}

absl::Status Transaction::Commit(
    absl::FunctionRef<std::string(std::span<const std::string>)> index_of,
    std::vector<std::string>& warnings) {
  absl::Status status = TakeEffect(index_of(names_));
  if (status.ok()) {
    status = Tidy(index_of);
  } else if (const absl::StatusOr<State> state = Inspect(); !state.ok()) {
    return Annotate(status, "the save may or may not have taken effect");
  } else if (state->current_id != options_.id) {
    return status;
  }
  has_begun_ = false;
  if (!status.ok()) {
    warnings.push_back(
        absl::StrCat("the checkpoint is saved, but its folder is not tidied until the next save: ",
                     status.message()));
  }
  return absl::OkStatus();
}

void Transaction::Abort() {
  if (!std::exchange(has_begun_, false)) return;
  const absl::StatusOr<State> state = Inspect();
  if (!state.ok() || !ClearLeftovers(*state).ok() || state->ids.contains(options_.id)) return;
  for (const auto& [name, contents] : absent_) options_.folder.Remove(name).IgnoreError();
}

}  // namespace weightlift
