#include "loader/family/config_file.h"

#include <memory>

#include "base/limits.h"
#include "base/status.h"
#include "loader/checkpoint/header.h"
#include "loader/checkpoint/messages.h"
#include "loader/checkpoint/names.h"
#include "loader/checkpoint/place.h"

namespace weightlift {

absl::StatusOr<ConfigFile> ReadConfigFile(Storage& storage, const std::string& checkpoint) {
  WL_ASSIGN_OR_RETURN(const Place place, FindPlace(storage, checkpoint));
  ConfigFile config{.path = JoinPath(place.folder, "config.json")};
  const absl::StatusOr<std::unique_ptr<File>> file = storage.Open(config.path);
  if (absl::IsNotFound(file.status())) return config;
  WL_RETURN_IF_ERROR(file.status());
  WL_RETURN_IF_ERROR(CheckLimit(Printable(config.path), (*file)->size(), kMaxConfigBytes, "bytes"));
  WL_ASSIGN_OR_RETURN(config.text, ReadText(**file, 0, (*file)->size()));
  return config;
}

}  // namespace weightlift
