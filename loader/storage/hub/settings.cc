#include "loader/storage/hub/settings.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"

namespace weightlift {
namespace {

// Replaces $NAME and ${NAME} where that variable is set, as huggingface_hub does in its paths.
std::string WithVariables(std::string_view text, const Variables& variables) {
  std::string result;
  for (size_t at = text.find('$'); at != std::string_view::npos; at = text.find('$')) {
    result += text.substr(0, at);
    text.remove_prefix(at + 1);
    const bool braced = text.starts_with('{') && absl::StrContains(text, '}');
    const auto in_name = [](char c) { return absl::ascii_isalnum(c) || c == '_'; };
    const std::string_view name =
        braced ? text.substr(1, text.find('}') - 1)
               : text.substr(0, std::ranges::find_if_not(text, in_name) - text.begin());
    const auto found = variables.all().find(name);
    if (found == variables.all().end()) {
      result += '$';
      continue;
    }
    result += found->second;
    text.remove_prefix(name.size() + (braced ? 2 : 0));
  }
  return result.append(text);
}

}  // namespace

HubSettings HubSettings::From(const Variables& variables) {
  // The path that the first of `names` gives, else `usual` in `folder` if there is one.
  const auto path = [&](std::initializer_list<std::string_view> names, const std::string& folder,
                        const char* usual) {
    const std::string given = WithVariables(variables.Expand(variables.First(names)), variables);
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
