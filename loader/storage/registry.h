#pragma once

#include <initializer_list>
#include <memory>
#include <string>

#include "loader/storage/storage.h"

namespace weightlift {

// A driver's entry in the registry of schemes. Each driver defines one as a global, so a program
// reads just those schemes whose drivers it links.
class DriverRegistration {
 public:
  // Gets the checkpoint as the user named it. It contacts nothing and starts no thread.
  using Factory = std::unique_ptr<Storage> (*)(const std::string& given);

  DriverRegistration(std::initializer_list<const char*> schemes, Factory factory) noexcept;
};

// A Storage for local paths and the addresses of all drivers. Callers pass addresses
// WithoutSecrets; it takes the secrets from `given`, a checkpoint as the user named it. A queue
// serves the files of one checkpoint.
std::unique_ptr<Storage> NewAnyStorage(const std::string& given = "");

}  // namespace weightlift
