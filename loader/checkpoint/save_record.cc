#include "loader/checkpoint/save_record.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/json_tree.h"
#include "base/text.h"
#include "loader/storage/published_hash.h"

namespace weightlift {

SaveRecord SaveRecord::FromJson(std::string_view json) {
  const JsonTree tree = ParseJsonTree(json).value_or(JsonTree());
  if (tree["version"].text != "1") {
    return {.problem = absl::StrCat("its version is ", tree["version"].Describe(),
                                    ", and this weightlift knows only 1")};
  }
  SaveRecord record{.id = tree["save"].text};
  for (const JsonTree& hash : tree["hashes"].items) {
    if (PublishedHash::Parse(hash.text).empty()) {
      return {.problem = absl::StrCat("that of ", Quote(hash.key), " is malformed")};
    }
    record.hashes[hash.key] = hash.text;
  }
  return record;
}

std::string SaveRecord::ToJson() const {
  const auto quoted = [](std::string* out, const std::string& text) { *out += JsonString(text); };
  return absl::StrCat("{\n    \"version\": 1,\n    \"save\": ", JsonString(id),
                      ",\n    \"hashes\": {\n      ",
                      absl::StrJoin(hashes, ",\n      ", absl::PairFormatter(quoted, ": ", quoted)),
                      "\n    }\n  }");
}

}  // namespace weightlift
