#include "loader/family/catalogue.h"

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "loader/checkpoint/messages.h"
#include "loader/family/config_reader.h"

namespace weightlift {
namespace {

// A JSON file that is built into the program.
struct DataFile {
  std::string_view folder;
  std::string_view name;
  std::string_view json;
};

constexpr DataFile kDataFiles[] = {
#include "loader/family/data_files.h"
};

void Replace(JsonTree& object, const JsonTree& member) {
  std::erase_if(object.items, [&](const JsonTree& item) { return item.key == member.key; });
  object.items.push_back(member);
}

void MergeOver(JsonTree& merged, const JsonTree& file) {
  for (const JsonTree& field : file.items) {
    JsonTree value = field;
    if (merged[field.key].kind == JsonTree::Kind::kObject) {
      value = merged[field.key];
      for (const JsonTree& member : field.items) Replace(value, member);
    }
    Replace(merged, value);
  }
}

JsonTree LoadDataFile(std::string_view name) {
  const DataFile* file = std::ranges::find(kDataFiles, name, &DataFile::name);
  CHECK(file != std::end(kDataFiles)) << name;
  absl::StatusOr<JsonTree> own = ParseJsonTree(file->json);
  CHECK_OK(own.status()) << name;
  const JsonTree& base = (*own)["base"];
  if (!base.present()) return *std::move(own);
  JsonTree merged{.kind = JsonTree::Kind::kObject};
  if (base.kind == JsonTree::Kind::kString) merged = LoadDataFile(base.text);
  for (const JsonTree& one : base.items) MergeOver(merged, LoadDataFile(one.text));
  MergeOver(merged, *own);
  return merged;
}

absl::StatusOr<JsonTree> FindDataFile(std::string_view folder, const JsonTree& object,
                                      std::string_view field) {
  const JsonTree& name = object[field];
  std::vector<std::string_view> known;
  for (const DataFile& file : kDataFiles) {
    if (file.folder != folder) continue;
    if (absl::EqualsIgnoreCase(file.name, name.text)) return LoadDataFile(file.name);
    known.push_back(file.name);
  }
  return Refusal(name.present() ? absl::StrCat("has the unknown ", field, " ", name.Describe())
                                : absl::StrCat("has no ", field),
                 " (known: ", absl::StrJoin(known, ", "), ")");
}

// A value in a config, and its path as a message names it.
struct Setting {
  std::string path;
  const JsonTree* value;
};

// What is given at `path` under `object`. Dots lead into objects, and * into each item of one.
std::vector<Setting> SettingsAt(const JsonTree& object, std::string_view path) {
  std::vector<Setting> found = {{object.key, &object}};
  for (const std::string_view step : absl::StrSplit(path, '.')) {
    std::vector<Setting> inner;
    for (const Setting& outer : found) {
      const auto add = [&](const JsonTree& item) {
        if (!item.present()) return;
        inner.push_back(
            {absl::StrCat(outer.path, outer.path.empty() ? "" : ".", Printable(item.key)), &item});
      };
      if (step == "*") {
        std::ranges::for_each(outer.value->items, add);
      } else {
        add((*outer.value)[step]);
      }
    }
    found = std::move(inner);
  }
  return found;
}

absl::Status CheckAccepted(const JsonTree& object, const JsonTree& data) {
  for (const JsonTree& accepted : data["accept"].items) {
    for (const auto& [path, value] : SettingsAt(object, accepted.key)) {
      if (IsOneOf(*value, accepted)) continue;
      if (accepted.items.empty()) return Refusal("has ", path, ", for which no split is known");
      std::vector<std::string> known;
      known.reserve(accepted.items.size());
      for (const JsonTree& item : accepted.items) known.push_back(item.Describe());
      return Refusal("gives ", path, " as ", value->Describe(),
                     " (known: ", absl::StrJoin(known, ", "), ")");
    }
  }
  return absl::OkStatus();
}

bool AreEqual(const JsonTree& one, const JsonTree& other) {
  return one.kind == other.kind && one.text == other.text &&
         std::ranges::equal(one.items, other.items, AreEqual);
}

}  // namespace

absl::StatusOr<JsonTree> FindFamily(const JsonTree& config) {
  WL_ASSIGN_OR_RETURN(JsonTree family, FindDataFile("families", config, "model_type"));
  WL_RETURN_IF_ERROR(CheckAccepted(config, family));
  return family;
}

absl::StatusOr<JsonTree> FindWeightFormat(const JsonTree& quantization) {
  if (!quantization.present()) return LoadDataFile("unquantised");
  WL_ASSIGN_OR_RETURN(JsonTree format, FindDataFile("formats", quantization, "quant_method"));
  WL_RETURN_IF_ERROR(CheckAccepted(quantization, format));
  if (const JsonTree& overrides = format["overrides"]; overrides.present()) {
    // An empty entry only leaves modules unquantised, which their tensors show.
    for (const JsonTree& entry : quantization[overrides.text].items) {
      if (entry.items.empty()) continue;
      return Refusal("gives the modules ", Quote(entry.key),
                     " settings of their own, in quantization_config.", overrides.text);
    }
  }
  return format;
}

absl::StatusOr<JsonTree> FindWeightSettings(const JsonTree& quantization, const JsonTree& format) {
  if (!format["settings"].present()) return quantization;
  const std::vector<Setting> groups = SettingsAt(quantization, format["settings"].text);
  if (groups.empty()) return JsonTree{};
  JsonTree settings = *groups[0].value;
  settings.key = groups[0].path;
  for (const JsonTree& name : format["same"].items) {
    const JsonTree& first = settings[name.text];
    for (const auto& [path, group] : groups) {
      if (AreEqual((*group)[name.text], first)) continue;
      return Refusal("mixes formats: ", name.text, " differs between ", settings.key, " and ",
                     path);
    }
  }
  return settings;
}

JsonTree KeepF32Table() { return LoadDataFile("keep_f32"); }

}  // namespace weightlift
