#include "loader/family/precision.h"

#include <algorithm>
#include <set>

#include "base/json_tree.h"
#include "base/status.h"
#include "loader/checkpoint/config.h"
#include "loader/checkpoint/messages.h"
#include "loader/family/catalogue.h"
#include "loader/layout/casting.h"

namespace weightlift {
namespace {

// A model may be made of others, each with a config of its own.
void AddModelTypes(const JsonTree& config, std::set<std::string_view>& types) {
  types.insert(config["model_type"].text);
  for (const JsonTree& field : config.items) {
    if (field.kind == JsonTree::Kind::kObject) AddModelTypes(field, types);
  }
}

}  // namespace

absl::StatusOr<std::vector<std::string>> NamesKeptInF32(Storage& storage,
                                                        const std::string& checkpoint,
                                                        const Manifest& manifest,
                                                        std::string_view dtype) {
  std::vector<std::string> none;
  WL_ASSIGN_OR_RETURN(const std::optional<DType> target, ParseCastType(dtype));
  if (!target.has_value() || target == DType::kF32 ||
      std::ranges::count(manifest.tensors(), DType::kF32, &StoredTensor::dtype) == 0 ||
      IsMostlyNarrower(manifest)) {
    return none;
  }
  constexpr std::string_view kWhy = "cannot tell which tensors must stay in F32";
  const absl::StatusOr<ConfigFile> file = ReadConfigFile(storage, checkpoint);
  // A store may deny what is absent, and a signed address opens nothing beside its file.
  if (absl::IsPermissionDenied(file.status()) || absl::IsUnauthenticated(file.status())) {
    if (std::ranges::any_of(manifest.files(), &StoredFile::remote)) return none;
  }
  WL_RETURN_IF_ERROR(Annotate(file.status(), kWhy));
  if (!file->bytes.has_value()) return none;
  const absl::StatusOr<JsonTree> config = ParseJsonTree(*file->bytes);
  if (!config.ok()) {
    return Refusal(kWhy, ": ", Printable(file->path),
                   " cannot be read: ", config.status().message(), "; mend it, or move it away");
  }

  return NamesKeptInF32(*config, *target);
}

std::vector<std::string> NamesKeptInF32(const JsonTree& config, DType target) {
  std::set<std::string_view> types;
  AddModelTypes(config, types);
  const JsonTree table = KeepF32Table();
  std::set<std::string> names;
  for (const std::string_view type : types) {
    for (const JsonTree& name : table[type]["always"].items) names.insert(name.text);
    if (target != DType::kF16) continue;
    for (const JsonTree& name : table[type]["f16"].items) names.insert(name.text);
  }
  return std::vector(names.begin(), names.end());
}

}  // namespace weightlift
