#include "loader/checkpoint/config.h"

#include <memory>
#include <utility>

#include "absl/strings/match.h"
#include "base/limits.h"
#include "base/status.h"
#include "loader/checkpoint/header.h"
#include "loader/checkpoint/index.h"
#include "loader/checkpoint/json.h"
#include "loader/checkpoint/messages.h"
#include "loader/checkpoint/names.h"

namespace weightlift {

absl::StatusOr<std::optional<std::string>> ConfiguredWeights(Storage& storage,
                                                             const std::string& folder) {
  const std::string path = JoinPath(folder, "config.json");
  const absl::StatusOr<std::unique_ptr<File>> file = storage.Open(path);
  if (absl::IsNotFound(file.status()) || absl::IsPermissionDenied(file.status()) ||
      absl::IsInvalidArgument(file.status())) {
    return std::nullopt;
  }
  WL_RETURN_IF_ERROR(file.status());
  if ((*file)->size() > kMaxConfigBytes) return std::nullopt;
  WL_ASSIGN_OR_RETURN(std::string text, ReadText(**file, 0, (*file)->size()));
  // Any other config need not even be JSON.
  if (!absl::StrContains(text, kWeightsKey)) return std::nullopt;
  const auto refuse = [&](const auto&... cause) {
    return Refusal(Printable(path), cause..., "; correct it, or give the path of a file or index");
  };
  const absl::StatusOr<std::optional<std::string>> given = ParseConfigJson(std::move(text));
  if (!given.ok()) return refuse(" cannot be read: ", given.status().message());
  const std::optional<std::string>& value = *given;
  if (!value) return std::nullopt;
  std::optional<std::string> name = ConfineToFolder(*value);
  if (name && (name->ends_with(".safetensors") || name->ends_with(".safetensors.index.json"))) {
    return name;
  }
  return refuse(" gives ", kWeightsKey, " as ", Quote(*value),
                ", which is no safetensors file or index within its folder");
}

}  // namespace weightlift
