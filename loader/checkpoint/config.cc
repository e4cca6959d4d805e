#include "loader/checkpoint/config.h"

#include <memory>

#include "absl/strings/match.h"
#include "base/encoding.h"
#include "base/json_tree.h"
#include "base/limits.h"
#include "base/status.h"
#include "loader/checkpoint/header.h"
#include "loader/checkpoint/index.h"
#include "loader/checkpoint/messages.h"
#include "loader/checkpoint/names.h"
#include "loader/checkpoint/place.h"

namespace weightlift {
namespace {

// Unless `needed`, a config that is too large or may not be opened counts as absent.
absl::StatusOr<ConfigFile> ReadConfigIn(Storage& storage, const std::string& folder,
                                        std::string_view name, bool needed) {
  ConfigFile config{.path = JoinPath(folder, name)};
  const absl::StatusOr<std::unique_ptr<File>> file = storage.Open(config.path);
  const absl::Status status =
      file.ok() ? CheckLimit(Printable(config.path), (*file)->size(), kMaxConfigBytes, "bytes")
                : file.status();
  const bool unusable = absl::IsPermissionDenied(status) || absl::IsInvalidArgument(status);
  if (absl::IsNotFound(status) || (unusable && !needed)) return config;
  WL_RETURN_IF_ERROR(status);
  WL_ASSIGN_OR_RETURN(config.bytes, ReadText(**file, 0, (*file)->size()));
  return config;
}

}  // namespace

absl::StatusOr<ConfigFile> ReadConfigFile(Storage& storage, const std::string& checkpoint,
                                          std::string_view name) {
  WL_ASSIGN_OR_RETURN(const Place place, FindPlace(storage, checkpoint));
  return ReadConfigIn(storage, place.folder, name, /*needed=*/true);
}

absl::StatusOr<std::optional<std::string>> ConfiguredWeights(Storage& storage,
                                                             const std::string& folder) {
  WL_ASSIGN_OR_RETURN(const ConfigFile file,
                      ReadConfigIn(storage, folder, "config.json", /*needed=*/false));
  // A config without the key need not even be JSON.
  const absl::StatusOr<std::string> text = DecodeText(file.bytes.value_or(""));
  if (text.ok() && !absl::StrContains(*text, kWeightsKey)) return std::nullopt;
  const auto refuse = [&](const auto&... cause) {
    return Refusal(Printable(file.path), cause...,
                   "; correct it, or give the path of a file or index");
  };
  const absl::StatusOr<JsonTree> config = ParseJsonTree(*file.bytes);
  if (!config.ok()) return refuse(" cannot be read: ", config.status().message());
  const JsonTree& value = (*config)[kWeightsKey];
  if (!value.present()) return std::nullopt;
  std::optional<std::string> name = ConfineToFolder(value.text);
  if (name && (name->ends_with(".safetensors") || name->ends_with(".safetensors.index.json"))) {
    return name;
  }
  return refuse(" gives ", kWeightsKey, " as ", value.Describe(),
                ", which is no safetensors file or index within its folder");
}

}  // namespace weightlift
