#pragma once

#include <memory>
#include <string>

#include "loader/storage/storage.h"

namespace weightlift {

// A Storage for local paths and the addresses of all drivers. Callers pass addresses
// WithoutSecrets; it takes the secrets from `given`, a checkpoint as the user named it. A queue
// serves the files of one checkpoint.
std::unique_ptr<Storage> NewAnyStorage(const std::string& given = "");

}  // namespace weightlift
