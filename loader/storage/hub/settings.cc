#include "loader/storage/hub/settings.h"

#include "absl/strings/ascii.h"

namespace weightlift {

HubSettings HubSettings::From(const Variables& variables) {
  // The path that the first of `names` gives, else `usual` in `folder` if there is one.
  const auto path = [&](std::initializer_list<std::string_view> names, const std::string& folder,
                        const char* usual) {
    const std::string given = variables.Expand(variables.First(names));
    return !given.empty() || folder.empty() ? given : folder + "/" + usual;
  };
  const std::string caches = path({"XDG_CACHE_HOME"}, variables["HOME"], ".cache");
  const std::string home = path({"HF_HOME"}, caches, "huggingface");

  HubSettings settings = {
      .endpoint = variables["HF_ENDPOINT"],
      .offline = variables.IsTrue(variables["HF_HUB_OFFLINE"].empty() ? "TRANSFORMERS_OFFLINE"
                                                                      : "HF_HUB_OFFLINE"),
      .cache = path({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home, "hub"),
  };
  if (settings.endpoint.empty()) settings.endpoint = "https://huggingface.co";
  while (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
  if (variables.IsTrue("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return settings;
  for (const char* name : {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}) {
    settings.token = absl::StripAsciiWhitespace(variables[name]);
    settings.token_source = name;
    if (!settings.token.empty()) return settings;
  }
  settings.token_source = path({"HF_TOKEN_PATH"}, home, "token");
  return settings;
}

}  // namespace weightlift
