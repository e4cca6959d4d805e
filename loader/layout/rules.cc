#include "loader/layout/rules.h"

#include <google/protobuf/json/json.h>
#include <re2/re2.h>
#include <simdjson.h>

#include <set>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "loader/base/status.h"
#include "loader/base/text.h"

namespace weightlift {
namespace {

constexpr uint32_t kLayoutVersion = 1;
// A shard is filled from one box for each combination of segments.
constexpr uint64_t kMaxBoxes = 4096;

absl::Status CheckVersion(uint64_t version) {
  if (version <= kLayoutVersion) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("the layout has version ", version,
                                                 ", and this weightlift reads version ",
                                                 kLayoutVersion, "; upgrade it"));
}

// Protobuf's parser joins a list that is given twice and drops a null, both without a word.
absl::Status CheckFields(simdjson::dom::element json, const google::protobuf::Descriptor& type,
                         const std::string& where) {
  if (!json.is_object()) return absl::InvalidArgumentError(where + " must be a JSON object");
  std::set<const google::protobuf::FieldDescriptor*> seen;
  for (const auto [key, value] : simdjson::dom::object(json)) {
    const auto* field = type.FindFieldByName(key);
    if (field == nullptr) field = type.FindFieldByCamelcaseName(key);
    if (field == nullptr) {
      std::vector<std::string_view> known;
      known.reserve(type.field_count());
      for (int i = 0; i < type.field_count(); ++i) known.push_back(type.field(i)->name());
      return absl::InvalidArgumentError(absl::StrCat(where, " has the unknown field ", Quote(key),
                                                     "; its fields are ",
                                                     absl::StrJoin(known, ", ")));
    }
    const auto refuse = [&](std::string_view why) {
      return absl::InvalidArgumentError(absl::StrCat(Quote(field->name()), " in ", where, why));
    };
    if (!seen.insert(field).second) return refuse(" is given twice");
    if (value.is_null()) return refuse(" is null; give a value or leave it out");
    if (field->is_repeated() != value.is_array()) {
      return refuse(field->is_repeated() ? " must be a list, in [ ]" : " must not be a list");
    }
    if (field->message_type() == nullptr) continue;
    int number = 0;
    for (const simdjson::dom::element item : simdjson::dom::array(value)) {
      const std::string item_name =
          absl::StrCat(absl::StripSuffix(field->name(), "s"), " ", ++number,
                       &type == v1::Layout::descriptor() ? "" : absl::StrCat(" of ", where));
      WL_RETURN_IF_ERROR(CheckFields(item, *field->message_type(), item_name));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckRule(const v1::Rule& rule) {
  if (rule.match().empty()) return absl::InvalidArgumentError("it has no 'match' pattern");
  if (const RE2 pattern(rule.match(), RE2::Quiet); !pattern.ok()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "it is not an RE2 pattern: ", Printable(pattern.error()), "; any text is written .*"));
  }
  if (rule.skip() && !rule.split().empty()) {
    return absl::InvalidArgumentError("it has both 'skip' and 'split'; keep one");
  }
  std::set<std::string_view> axes;
  uint64_t boxes = 1;
  for (const v1::Split& split : rule.split()) {
    if (split.axes().empty()) return absl::InvalidArgumentError("a split names no 'axes'");
    for (const std::string& axis : split.axes()) {
      if (!axes.insert(axis).second) {
        return absl::InvalidArgumentError(absl::StrCat("it uses the axis ", Quote(axis), " twice"));
      }
    }
    if (split.has_granule() && split.granule() == 0) {
      return absl::InvalidArgumentError("'granule' must be at least 1");
    }
    boxes *= std::max(1, split.segments_size());
    if (boxes > kMaxBoxes) {
      return absl::InvalidArgumentError(
          absl::StrCat("its segments make more than ", kMaxBoxes, " parts"));
    }
  }
  return absl::OkStatus();
}

}  // namespace

std::optional<v1::Layout> PresetLayout(std::string_view name) {
  if (name == "replicate") return v1::Layout();
  if (name != "fsdp") return std::nullopt;
  v1::Layout layout;
  v1::Rule& rule = *layout.add_rules();
  rule.set_match(".*");
  rule.set_min_dims(1);
  rule.add_split()->add_axes("fsdp");
  return layout;
}

absl::StatusOr<v1::Layout> ParseLayout(std::string_view json) {
  absl::ConsumePrefix(&json, "\xef\xbb\xbf");
  if (absl::StrContains(json.substr(0, 4), '\0')) {
    return absl::InvalidArgumentError("it looks like UTF-16 or UTF-32; save it as UTF-8");
  }
  simdjson::dom::parser parser;
  simdjson::dom::element root;
  const simdjson::error_code syntax = parser.parse(simdjson::padded_string(json)).get(root);
  if (syntax == simdjson::SUCCESS) {
    // A later version may have fields that this one does not know.
    uint64_t version = 0;
    if (root["version"].get(version) == simdjson::SUCCESS) {
      WL_RETURN_IF_ERROR(CheckVersion(version));
    }
    WL_RETURN_IF_ERROR(CheckFields(root, *v1::Layout::descriptor(), "the layout"));
  }
  v1::Layout layout;
  // Of the two parsers, only this one says on which line it stopped.
  const absl::Status parsed = google::protobuf::json::JsonStringToMessage(json, &layout);
  std::string problem = Printable(parsed.message());
  absl::RemoveExtraAsciiWhitespace(&problem);
  if (syntax != simdjson::SUCCESS) {
    return absl::InvalidArgumentError(absl::StrCat(
        "it is not valid JSON (", parsed.ok() ? "" : problem + "; ",
        R"-(JSON has no comments, single quotes or trailing commas, and writes \. as \\.))-"));
  }
  if (!parsed.ok()) return absl::InvalidArgumentError(problem);
  WL_RETURN_IF_ERROR(CheckLayout(layout));
  return layout;
}

absl::Status CheckLayout(const v1::Layout& layout) {
  WL_RETURN_IF_ERROR(CheckVersion(layout.version()));
  for (int i = 0; i < layout.rules_size(); ++i) {
    WL_RETURN_IF_ERROR(Annotate(CheckRule(layout.rules(i)), NameRule(layout, i)));
  }
  return absl::OkStatus();
}

std::string NameRule(const v1::Layout& layout, int index) {
  return absl::StrCat("rule ", index + 1, " (", Quote(layout.rules(index).match()), ")");
}

}  // namespace weightlift
