#include "base/json_tree.h"

#include <simdjson.h>
#include <utf8_validity.h>

#include <algorithm>
#include <new>

#include "absl/base/no_destructor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "base/encoding.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"

namespace weightlift {
namespace {

bool IsPythonNumber(std::string_view word) {
  absl::ConsumePrefix(&word, "-");
  return word == "NaN" || word == "Infinity" ||
         (word.size() > 18 && word.find_first_not_of("0123456789") == std::string_view::npos);
}

// A walk over a document's brackets and commas that stops at the first mistake. simdjson reads
// the strings and numbers, but cannot say where a whole document went wrong.
class JsonWalker {
 public:
  JsonWalker(std::string_view text, bool keep_items) : text_(text), keep_items_(keep_items) {}

  absl::StatusOr<JsonTree> Walk(uint64_t depth) {
    JsonTree root;
    WL_RETURN_IF_ERROR(ReadValue(root, depth));
    SkipSpace();
    if (!rest_.empty()) return Mistake("text after the end");
    return root;
  }

 private:
  using enum JsonTree::Kind;

  void SkipSpace() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
  }

  bool Take(std::string_view token) {
    SkipSpace();
    return absl::ConsumePrefix(&rest_, token);
  }

  absl::Status ReadValue(JsonTree& value, uint64_t depth) {
    if (Take("{")) return ReadItems(value, kObject, depth + 1);
    if (Take("[")) return ReadItems(value, kList, depth + 1);
    value.kind = kString;
    if (rest_.starts_with('"')) return ReadString(value.text);
    const auto in_word = [](char c) {
      return absl::ascii_isalnum(c) || absl::StrContains("+-.", c);
    };
    const std::string_view word(rest_.begin(), std::ranges::find_if_not(rest_, in_word));
    if (!IsPythonNumber(word)) {
      simdjson::dom::element scalar;
      if (!Parse(word, scalar)) return Mistake("expected a value");
      value.kind = scalar.is_null() ? kNull : scalar.is_bool() ? kBool : kNumber;
    }
    if (value.present()) value.text = word;
    rest_.remove_prefix(word.size());
    return absl::OkStatus();
  }

  absl::Status ReadItems(JsonTree& parent, JsonTree::Kind kind, uint64_t depth) {
    WL_RETURN_IF_ERROR(CheckLimit("its JSON", depth, kMaxNesting, "levels of nesting"));
    parent.kind = kind;
    const std::string_view close = kind == kObject ? "}" : "]";
    for (size_t count = 0; !Take(close); ++count) {
      if (count > 0 && !Take(",")) return Mistake(absl::StrCat("expected ',' or '", close, "'"));
      SkipSpace();
      if (rest_.starts_with(close)) return Mistake("a comma before the closing bracket");
      JsonTree item = {.key = absl::StrCat(count)};
      if (kind == kObject) {
        if (!rest_.starts_with('"')) return Mistake("expected a name in double quotes");
        WL_RETURN_IF_ERROR(ReadString(item.key));
        if (!Take(":")) return Mistake("expected ':'");
      }
      WL_RETURN_IF_ERROR(ReadValue(item, depth));
      if (keep_items_) parent.items.push_back(std::move(item));
    }
    return absl::OkStatus();
  }

  absl::Status ReadString(std::string& contents) {
    size_t end = 1;
    for (; end < rest_.size() && rest_[end] != '"'; ++end) {
      if (rest_[end] == '\n' || rest_[end] == '\r') return Mistake("a line break in a string", end);
      if ((rest_[end] & 0xe0) == 0) return Mistake("a control character in a string", end);
      if (rest_[end] != '\\' || end + 1 == rest_.size()) continue;
      if (!absl::StrContains(R"("\/bfnrtu)", rest_[++end])) {
        return Mistake(R"(a lone backslash, which JSON writes as \\)", end - 1);
      }
    }
    simdjson::dom::element scalar;
    if (!Parse(rest_.substr(0, end + 1), scalar)) {
      const size_t valid = utf8_range::SpanStructurallyValid(rest_.substr(0, end));
      if (valid < end || end == rest_.size()) return Mistake("a byte that is not UTF-8", valid);
      return Mistake(R"(a string with a bad \u escape)");
    }
    contents = std::string_view(scalar);
    rest_.remove_prefix(end + 1);
    return absl::OkStatus();
  }

  bool Parse(std::string_view token, simdjson::dom::element& scalar) {
    const simdjson::error_code error = parser_.parse(token.data(), token.size()).get(scalar);
    if (error == simdjson::MEMALLOC) throw std::bad_alloc();  // As any other allocation would.
    return error == simdjson::SUCCESS;
  }

  // The error for a mistake `ahead` bytes from here. What stands there may tell more than `cause`.
  absl::Status Mistake(std::string_view cause, size_t ahead = 0) const {
    const std::string_view after = rest_.substr(ahead);
    const std::string_view before = text_.substr(0, text_.size() - after.size());
    if (after.empty()) cause = "it ends too early";
    if (after.starts_with("//") || after.starts_with("/*") || after.starts_with('#'))
      cause = "a comment";
    if (after.starts_with('\'')) cause = "a single quote";
    if (after.starts_with('\0') && before.size() < 2)
      cause = "a zero byte, as in UTF-16 or UTF-32 with no byte order mark";
    const auto column = std::ranges::count_if(before.substr(before.rfind('\n') + 1),
                                              [](char c) { return (c & 0xc0) != 0x80; });
    return absl::InvalidArgumentError(absl::StrCat("it is not valid JSON at line ",
                                                   std::ranges::count(before, '\n') + 1,
                                                   ", column ", column + 1, ": ", cause));
  }

  const std::string_view text_;
  const bool keep_items_;
  std::string_view rest_ = text_;
  simdjson::dom::parser parser_;
};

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

absl::StatusOr<JsonTree> ParseJsonTree(std::string_view bytes) {
  WL_ASSIGN_OR_RETURN(const std::string text, DecodeText(std::string(bytes)));
  absl::StatusOr<JsonTree> root = JsonWalker(text, /*keep_items=*/true).Walk(0);
  if (!root.ok() || root->kind == JsonTree::Kind::kObject) return root;
  return absl::InvalidArgumentError("it is not a JSON object");
}

absl::Status CheckJsonSyntax(std::string_view text, uint64_t depth) {
  return JsonWalker(text, /*keep_items=*/false).Walk(depth).status();
}

std::string JsonString(std::string_view text) {
  std::string out = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\' || absl::ascii_iscntrl(c)) {
      absl::StrAppendFormat(&out, "\\u%04x", c);
    } else {
      out += c;
    }
  }
  return out + '"';
}

}  // namespace weightlift
