#include "loader/remote/hub/settings.h"

#include <initializer_list>

#include "absl/strings/ascii.h"

namespace weightlift {

HubSettings HubSettings::From(const std::function<std::string(const char*)>& variable) {
  const auto first = [](std::initializer_list<std::string> values) {
    for (const std::string& value : values) {
      if (!value.empty()) return value;
    }
    return std::string();
  };
  const auto is_true = [](const std::string& value) {
    const std::string word = absl::AsciiStrToLower(value);
    return word == "1" || word == "on" || word == "yes" || word == "true";
  };
  const auto path = [&](const char* name) {
    const std::string value = variable(name);
    return value.starts_with("~/") ? variable("HOME") + value.substr(1) : value;
  };
  const auto under = [](const std::string& folder, const char* name) {
    return folder.empty() ? folder : folder + "/" + name;
  };
  const std::string caches = first({path("XDG_CACHE_HOME"), under(variable("HOME"), ".cache")});
  const std::string home = first({path("HF_HOME"), under(caches, "huggingface")});

  HubSettings settings = {
      .endpoint = first({variable("HF_ENDPOINT"), "https://huggingface.co"}),
      .offline = is_true(first({variable("HF_HUB_OFFLINE"), variable("TRANSFORMERS_OFFLINE")})),
      .cache = first({path("HF_HUB_CACHE"), path("HUGGINGFACE_HUB_CACHE"), under(home, "hub")}),
  };
  while (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
  if (is_true(variable("HF_HUB_DISABLE_IMPLICIT_TOKEN"))) return settings;
  for (const char* name : {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}) {
    settings.token = absl::StripAsciiWhitespace(variable(name));
    settings.token_source = name;
    if (!settings.token.empty()) return settings;
  }
  settings.token_source = first({path("HF_TOKEN_PATH"), under(home, "token")});
  return settings;
}

}  // namespace weightlift
