#include "loader/storage/hub/login.h"

#include <filesystem>
#include <memory>
#include <optional>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "base/json_tree.h"
#include "base/machine.h"
#include "base/small_file.h"
#include "base/status.h"
#include "loader/cache/cache_writer.h"
#include "loader/storage/cloud/issuers.h"

namespace weightlift {
namespace {

constexpr absl::Duration kRenewAhead = absl::Minutes(1);
constexpr absl::Duration kLockPatience = absl::Seconds(30);
// The application that `hf auth login` asks its tokens for.
constexpr const char* kClientId = "26be6b09-91c5-47da-9861-d2d2bb7a7e36";

std::string TokenIn(const std::string& path) {
  return std::string(absl::StripAsciiWhitespace(ReadSmallFile(path).value_or("")));
}

// A setting in a section of the stored tokens, as huggingface_hub writes them.
std::string SettingOf(std::string_view section, std::string_view name) {
  const std::vector<std::string_view> parts =
      absl::StrSplit(section, absl::StrCat("\n", name, " = "));
  return parts.size() < 2 ? "" : std::string(parts[1].substr(0, parts[1].find('\n')));
}

// The section of `stored` that has `token`, if that is due to be renewed.
std::optional<std::string> DueLogin(const std::string& stored, const std::string& token) {
  for (const std::string_view section : absl::StrSplit(stored, "\n[")) {
    int64_t expiry = 0;
    if (SettingOf(section, "hf_token") == token && !SettingOf(section, "refresh_token").empty() &&
        absl::SimpleAtoi(SettingOf(section, "expires_at"), &expiry) &&
        absl::FromUnixSeconds(expiry) < absl::Now() + kRenewAhead) {
      return std::string(section);
    }
  }
  return std::nullopt;
}

// Under the lock, since each renewal may void the last refresh token.
absl::Status RenewLogin(const HubSettings& settings, const std::string& stored_path) {
  const std::string stored = ReadSmallFile(stored_path).value_or("");
  const std::optional<std::string> login = DueLogin(stored, TokenIn(settings.token_source));
  if (!login.has_value()) return absl::OkStatus();
  const std::string client = EnvironmentVariable("HF_DEVICE_CODE_OAUTH_CLIENT_ID");
  const std::string refresh_token = SettingOf(*login, "refresh_token");
  WL_ASSIGN_OR_RETURN(const HttpResponse response,
                      Fetch(PostForm(settings.endpoint + "/oauth/token",
                                     {{"grant_type", "refresh_token"},
                                      {"refresh_token", refresh_token},
                                      {"client_id", client.empty() ? kClientId : client}})));
  const JsonTree answer = ParseJsonTree(response.body).value_or(JsonTree());
  const std::string& token = answer["access_token"].text;
  const std::string& next = answer["refresh_token"].text;
  if (token.empty() || !FitsInHeader(token + next)) return absl::OkStatus();
  std::string renewed =
      absl::StrCat(login->substr(0, login->find('\n')), "\nhf_token = ", token,
                   "\nrefresh_token = ", next.empty() ? refresh_token : next, "\n");
  if (int seconds = 0; absl::SimpleAtoi(answer["expires_in"].text, &seconds)) {
    absl::StrAppend(&renewed, "expires_at = ", absl::ToUnixSeconds(absl::Now()) + seconds, "\n");
  }
  WL_RETURN_IF_ERROR(
      WriteAtomically(stored_path, absl::StrReplaceAll(stored, {{*login, renewed}}), 0600));
  return WriteAtomically(settings.token_source, token, 0600);
}

}  // namespace

absl::StatusOr<std::string> CurrentHubToken(const HubSettings& settings) {
  if (!settings.token.empty() || settings.token_source.empty()) return settings.token;
  const std::string stored_path =
      std::filesystem::path(settings.token_source).replace_filename("stored_tokens");
  const absl::Time deadline = absl::Now() + kLockPatience;
  for (;; absl::SleepFor(absl::Milliseconds(20))) {
    std::string token = TokenIn(settings.token_source);
    if (token.empty() || absl::Now() > deadline ||
        !DueLogin(ReadSmallFile(stored_path).value_or(""), token).has_value()) {
      return token;
    }
    // Where nothing can be stored, a renewal would void the login of whoever can.
    const auto lock = CacheWriter::TryLock({.lock = stored_path + ".lock"});
    if (!lock.ok()) return token;
    if (*lock == nullptr) continue;
    WL_RETURN_IF_ERROR(Annotate(RenewLogin(settings, stored_path), "cannot renew the Hub's login"));
    return TokenIn(settings.token_source);
  }
}

}  // namespace weightlift
