#include "cli/table.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "cli/console.h"

namespace weightlift {

void PrintTable(const std::vector<Row>& rows, std::string_view alignment) {
  // One very long cell should not widen every line.
  constexpr size_t kWidest = 80;
  std::vector<size_t> widths(alignment.size());
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      widths[i] = std::max(widths[i], std::min(Printable(row[i]).size(), kWidest));
    }
  }
  for (const Row& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string cell = Printable(row[i]);
      const std::string padding(widths[i] - std::min(widths[i], cell.size()), ' ');
      absl::StrAppend(&line, alignment[i] == 'l' ? cell + padding : padding + cell, "  ");
    }
    Print(absl::StrCat(absl::StripTrailingAsciiWhitespace(line), "\n"));
  }
}

}  // namespace weightlift
