#pragma once

#include <string>

#include "loader/storage/http/variables.h"

namespace weightlift {

// What the variables of huggingface_hub say.
struct HubSettings {
  static HubSettings From(const Variables& variables);

  // With no slash at its end.
  std::string endpoint;
  bool offline = false;
  // Empty if there is no home to have one.
  std::string cache;
  // A variable's value and name, or else no value and the path of a file that may have one.
  std::string token;
  std::string token_source;
};

}  // namespace weightlift
