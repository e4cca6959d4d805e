#include "loader/remote/cloud/variables.h"

#include <pwd.h>
#include <unistd.h>

#include <array>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace weightlift {

CloudVariables CloudVariables::OfThisProcess() {
  Map all;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::pair<std::string, std::string> pair =
        absl::StrSplit(*entry, absl::MaxSplits('=', 1));
    all.insert(pair);
  }
  return CloudVariables(std::move(all));
}

std::string CloudVariables::operator[](std::string_view name) const {
  const auto found = all_.find(name);
  return found == all_.end() ? "" : found->second;
}

std::string CloudVariables::First(std::initializer_list<std::string_view> names) const {
  for (const std::string_view name : names) {
    if (std::string value = (*this)[name]; !value.empty()) return value;
  }
  return "";
}

bool CloudVariables::IsTrue(std::string_view name) const {
  const std::string value = (*this)[name];
  return value == "1" || absl::EqualsIgnoreCase(value, "true");
}

std::string CloudVariables::Expand(std::string_view path) const {
  if (!path.starts_with("~/")) return std::string(path);
  std::string home = (*this)["HOME"];
  if (home.empty()) {
    passwd entry{};
    passwd* user = nullptr;
    std::array<char, 4096> buffer{};
    getpwuid_r(getuid(), &entry, buffer.data(), buffer.size(), &user);
    if (user != nullptr) home = user->pw_dir;
  }
  return absl::StrCat(home, path.substr(1));
}

}  // namespace weightlift
