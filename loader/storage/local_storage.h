#pragma once

#include <memory>

#include "loader/storage/storage.h"

namespace weightlift {

// The file systems mounted on this machine.
std::unique_ptr<Storage> NewLocalStorage();

}  // namespace weightlift
