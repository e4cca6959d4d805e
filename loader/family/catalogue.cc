#include "loader/family/catalogue.h"

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "loader/checkpoint/messages.h"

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

JsonTree LoadDataFile(std::string_view name) {
  const DataFile* file = std::ranges::find(kDataFiles, name, &DataFile::name);
  CHECK(file != std::end(kDataFiles)) << name;
  absl::StatusOr<JsonTree> own = ParseJsonTree(file->json);
  CHECK_OK(own.status()) << name;
  if (!(*own)["base"].present()) return *std::move(own);
  JsonTree merged = LoadDataFile((*own)["base"].text);
  for (const JsonTree& field : own->items) {
    JsonTree value = field;
    if (merged[field.key].kind == JsonTree::Kind::kObject) {
      value = merged[field.key];
      for (const JsonTree& member : field.items) Replace(value, member);
    }
    Replace(merged, value);
  }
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

absl::Status CheckAccepted(const JsonTree& value, const JsonTree& accepted) {
  std::vector<std::string> known;
  for (const JsonTree& item : accepted.items) {
    if (item.kind == value.kind && absl::EqualsIgnoreCase(item.text, value.text)) {
      return absl::OkStatus();
    }
    known.push_back(item.Describe());
  }
  return Refusal("gives quantization_config.", accepted.key, " as ", value.Describe(),
                 " (known: ", absl::StrJoin(known, ", "), ")");
}

}  // namespace

absl::StatusOr<JsonTree> FindFamily(const JsonTree& config) {
  return FindDataFile("families", config, "model_type");
}

absl::StatusOr<JsonTree> FindWeightFormat(const JsonTree& quantization) {
  if (!quantization.present()) return LoadDataFile("unquantised");
  WL_ASSIGN_OR_RETURN(JsonTree format, FindDataFile("formats", quantization, "quant_method"));
  for (const JsonTree& accepted : format["accept"].items) {
    const JsonTree& value = quantization[accepted.key];
    if (value.present()) WL_RETURN_IF_ERROR(CheckAccepted(value, accepted));
  }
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

JsonTree KeepF32Table() { return LoadDataFile("keep_f32"); }

}  // namespace weightlift
