#pragma once

#include <memory>
#include <string>

#include "loader/storage/writable_folder.h"

namespace weightlift {

// A folder on a mounted file system. Large files are written by direct I/O where that is allowed.
std::unique_ptr<WritableFolder> NewLocalFolder(std::string path);

}  // namespace weightlift
