#include "loader/family/json_tree.h"

#include <simdjson.h>

#include <algorithm>

#include "absl/base/no_destructor.h"
#include "absl/strings/strip.h"
#include "base/limits.h"
#include "base/status.h"
#include "loader/checkpoint/messages.h"

namespace weightlift {
namespace {

bool IsPythonNumber(std::string_view word) {
  absl::ConsumePrefix(&word, "-");
  return word == "NaN" || word == "Infinity" ||
         (word.size() > 18 && word.find_first_not_of("0123456789") == std::string_view::npos);
}

std::string QuotePythonNumbers(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    size_t end = 1;
    if (text[0] == '"') {
      while (end < text.size() && text[end] != '"') end += text[end] == '\\' ? 2 : 1;
      ++end;
    } else {
      end = std::max(end, text.find_first_of("\",:[]{} \t\r\n"));
    }
    const std::string_view word = text.substr(0, end);
    const std::string_view quote = IsPythonNumber(word) ? "\"" : "";
    absl::StrAppend(&out, quote, word, quote);
    text.remove_prefix(word.size());
  }
  return out;
}

JsonTree Convert(std::string key, simdjson::dom::element json) {
  using enum JsonTree::Kind;
  JsonTree tree = {.key = std::move(key)};
  if (json.is_object()) {
    tree.kind = kObject;
    for (const auto [name, value] : simdjson::dom::object(json)) {
      tree.items.push_back(Convert(std::string(name), value));
    }
  } else if (json.is_array()) {
    tree.kind = kList;
    for (const simdjson::dom::element item : simdjson::dom::array(json)) {
      tree.items.push_back(Convert(absl::StrCat(tree.items.size()), item));
    }
  } else if (json.is_string()) {
    tree.kind = kString;
    tree.text = std::string_view(json);
  } else if (!json.is_null()) {
    tree.kind = json.is_bool() ? kBool : kNumber;
    tree.text = simdjson::minify(json);
  }
  return tree;
}

}  // namespace

const JsonTree& JsonTree::operator[](std::string_view name) const {
  static const absl::NoDestructor<JsonTree> nothing;
  const auto found = std::ranges::find(items.rbegin(), items.rend(), name, &JsonTree::key);
  return found == items.rend() ? *nothing : *found;
}

std::string JsonTree::Describe() const {
  if (kind == Kind::kNull) return "null";
  if (kind == Kind::kList) return "a list";
  if (kind == Kind::kObject) return "an object";
  return kind == Kind::kString ? Quote(text) : text;
}

absl::StatusOr<JsonTree> ParseJsonTree(std::string_view text) {
  absl::ConsumePrefix(&text, "\xef\xbb\xbf");
  WL_RETURN_IF_ERROR(CheckNesting(text));
  simdjson::dom::parser parser;
  simdjson::dom::element root;
  const simdjson::error_code error =
      parser.parse(simdjson::padded_string(QuotePythonNumbers(text))).get(root);
  if (error != simdjson::SUCCESS) {
    return Refusal("it is not valid JSON (", simdjson::error_message(error), ")");
  }
  if (!root.is_object()) return Refusal("it is not a JSON object");
  return Convert("", root);
}

}  // namespace weightlift
