#include "loader/storage/http/index_page.h"

#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "base/static_pattern.h"
#include "loader/storage/address.h"
#include "loader/storage/http/url.h"
#include "re2/re2.h"

namespace weightlift {
namespace {

constexpr StaticPattern kLink = {R"re((?i)<a\s(?:[^>]*?\s)?href\s*=\s*(?:"([^"]*)"|'([^']*)'))re",
                                 RE2::Latin1};
constexpr StaticPattern kEscape = {"%([[:xdigit:]]{2})", RE2::Latin1};

}  // namespace

std::vector<std::string> NamesInIndexPage(std::string_view html, const std::string& url) {
  const std::string folder = UnescapeUrl(RedirectTarget(url, "./").value_or(url));
  std::set<std::string> names;
  for (std::string doubly, singly; RE2::FindAndConsume(&html, *kLink, &doubly, &singly);) {
    const absl::StatusOr<std::string> target = RedirectTarget(
        url,
        absl::StrReplaceAll(doubly + singly, {{"&amp;", "&"}, {"&#39;", "'"}, {"&#43;", "+"}}));
    if (!target.ok()) continue;
    const std::string whole = UnescapeUrl(WithoutSecrets(*target));
    if (!whole.starts_with(folder)) continue;
    std::string name(absl::StripSuffix(std::string_view(whole).substr(folder.size()), "/"));
    if (name.empty() || name == "." || name == ".." || absl::StrContains(name, '/')) continue;
    RE2::GlobalReplace(&name, *kEscape, "%25\\1");
    names.insert(std::move(name));
  }
  return {names.begin(), names.end()};
}

}  // namespace weightlift
