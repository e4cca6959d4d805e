#pragma once

#include <memory>
#include <string>

#include "loader/storage/storage.h"

namespace weightlift {

// The file systems mounted on this machine.
std::unique_ptr<Storage> NewLocalStorage();

// Like that Storage's Open, but the file's path() is `name`.
absl::StatusOr<std::unique_ptr<File>> OpenLocalFile(const std::string& path,
                                                    const std::string& name);

}  // namespace weightlift
