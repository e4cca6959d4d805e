#include "loader/checkpoint/index.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "absl/container/btree_map.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/encoding.h"
#include "base/limits.h"
#include "base/status.h"
#include "loader/checkpoint/formats.h"
#include "loader/checkpoint/header.h"
#include "loader/checkpoint/json.h"
#include "loader/checkpoint/messages.h"
#include "loader/checkpoint/place.h"

namespace weightlift {
namespace {

absl::Status Fill(Index& index, std::vector<std::pair<std::string, std::string>> weight_map) {
  const std::string path = Printable(index.path);
  if (weight_map.empty()) {
    return Refusal(path,
                   " lists no tensors: its weight_map is empty; download it again, or "
                   "remove it to load the files beside it");
  }
  absl::flat_hash_map<std::string_view, std::string> confined;
  absl::btree_map<std::string, uint32_t> positions;
  for (const auto& [tensor, file] : weight_map) {
    if (confined.contains(file)) continue;
    std::optional<std::string> name = ConfineToFolder(file);
    if (!name) {
      return Refusal(path, " puts tensor ", Quote(tensor), " in ", Quote(file),
                     ", which is not a relative path within the index's folder; move or link the "
                     "file into that folder and correct the index");
    }
    positions[*name] = 0;
    WL_RETURN_IF_ERROR(CheckLimit(path, positions.size(), kMaxWeightFiles, "files"));
    confined[file] = *std::move(name);
  }
  for (auto& [name, position] : positions) {
    position = index.files.size();
    index.files.push_back(name);
  }
  index.file_of.reserve(weight_map.size());
  for (auto& [tensor, file] : weight_map) {
    const uint32_t position = positions[confined[file]];
    const auto slot = index.file_of.try_emplace(std::move(tensor), position).first;
    if (slot->second != position) {
      return Refusal(path, " lists tensor ", Quote(slot->first), " twice, in ",
                     Quote(index.files[slot->second]), " and in ", Quote(file),
                     "; remove the wrong duplicate from the index");
    }
  }
  return absl::OkStatus();
}

}  // namespace

std::optional<std::string> ConfineToFolder(std::string_view name) {
  if (name.starts_with('/') || name.find('\0') != std::string_view::npos ||
      name.find("://") != std::string_view::npos) {
    return std::nullopt;
  }
  std::vector<std::string_view> parts =
      absl::StrSplit(name, absl::ByAnyChar("/\\"), absl::SkipEmpty());
  std::erase(parts, ".");
  if (parts.empty() || std::ranges::find(parts, "..") != parts.end()) return std::nullopt;
  return absl::StrJoin(parts, "/");
}

absl::StatusOr<Index> ReadIndex(Storage& storage, const std::string& path) {
  WL_ASSIGN_OR_RETURN(const std::unique_ptr<File> file, OpenWithCure(storage, path));
  WL_RETURN_IF_ERROR(
      CheckLimit("the index " + Printable(path), file->size(), kMaxIndexBytes, "bytes"));
  WL_ASSIGN_OR_RETURN(std::string bytes, ReadText(*file, 0, file->size()));
  WL_RETURN_IF_ERROR(file->CheckUnchanged());
  const std::string what = absl::StrCat(Printable(path), " is not a safetensors index: ");
  absl::StatusOr<std::string> text = DecodeText(std::move(bytes));
  if (!text.ok()) return Refusal(what, text.status().message(), kFetchAgain);
  const std::string start = text->substr(0, kSniffBytes);
  absl::StatusOr<IndexJson> json = ParseIndexJson(*std::move(text));
  if (IsOverLimit(json.status())) return Annotate(json.status(), Printable(path));
  if (json.ok() && json->weight_map) {
    Index index = {.path = path, .total_size = json->total_size};
    if (!json->record.empty()) index.record = SaveRecord::FromJson(json->record);
    WL_RETURN_IF_ERROR(Fill(index, *std::move(json->weight_map)));
    return index;
  }
  if (json.ok()) {
    return Refusal(what, "it has no weight_map", QuoteStart(start, file->remote()),
                   "; give the checkpoint's folder, or download the index again");
  }
  const std::optional<std::string> other = ExplainContent(start, file->remote());
  if (other && !absl::StrContains(start, "weight_map")) return Refusal(what, *other);
  return Refusal(what, json.status().message(),
                 "; if it is truncated, download it again, and if it was edited, correct it: "
                 "JSON has no comments or trailing commas");
}

}  // namespace weightlift
