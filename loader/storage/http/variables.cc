#include "loader/storage/http/variables.h"

#include <pwd.h>
#include <unistd.h>

#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace weightlift {

Variables Variables::OfThisProcess() {
  Map all;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::pair<std::string, std::string> pair =
        absl::StrSplit(*entry, absl::MaxSplits('=', 1));
    all.insert(pair);
  }
  return Variables(std::move(all));
}

std::string Variables::operator[](std::string_view name) const {
  const auto found = all_.find(name);
  return found == all_.end() ? "" : found->second;
}

std::string Variables::First(std::initializer_list<std::string_view> names) const {
  for (const std::string_view name : names) {
    if (std::string value = (*this)[name]; !value.empty()) return value;
  }
  return "";
}

bool Variables::IsTrue(std::string_view name) const {
  const std::string word = absl::AsciiStrToLower((*this)[name]);
  return word == "1" || word == "true" || word == "yes" || word == "on";
}

std::string Variables::Expand(std::string_view path) const {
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
