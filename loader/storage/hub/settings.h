#pragma once

#include <string>

#include "loader/storage/http/variables.h"

namespace weightlift {

// The settings in huggingface_hub's environment variables.
struct HubSettings {
  static HubSettings From(const Variables& variables);

  // With no slash at its end.
  std::string endpoint;
  bool offline = false;
  // The cache's folder. Empty if no variable names one and there is no home folder.
  std::string cache;
  // A variable's value and name, or else no value and the path of a file that may have one.
  std::string token;
  std::string token_source;
};

}  // namespace weightlift
