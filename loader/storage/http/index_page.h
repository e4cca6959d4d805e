#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace weightlift {

// The names, sorted, that a page of HTML links to directly inside the folder at `url`, which ends
// in a slash. They are unescaped, except that a '%' that could be mistaken for an escape is "%25".
std::vector<std::string> NamesInIndexPage(std::string_view html, const std::string& url);

}  // namespace weightlift
