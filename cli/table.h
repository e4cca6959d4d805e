#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace weightlift {

using Row = std::vector<std::string>;

// Prints rows, the first being the headings, in columns. `alignment` has an 'l' or an 'r' for each.
void PrintTable(const std::vector<Row>& rows, std::string_view alignment);

}  // namespace weightlift
