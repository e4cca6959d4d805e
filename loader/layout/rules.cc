#include "loader/layout/rules.h"

#include <google/protobuf/json/json.h>
#include <re2/re2.h>

#include <algorithm>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/encoding.h"
#include "base/fork_lock.h"
#include "base/json_tree.h"
#include "base/limits.h"
#include "base/status.h"
#include "loader/checkpoint/messages.h"
#include "loader/layout/casting.h"

namespace weightlift {
namespace {

using google::protobuf::FieldDescriptor;

constexpr uint32_t kLayoutVersion = 1;

absl::Status CheckVersion(uint64_t version) {
  if (version <= kLayoutVersion) return absl::OkStatus();
  return Refusal("the layout has version ", version, ", and this weightlift reads version ",
                 kLayoutVersion, "; upgrade it");
}

// What a value of `field` must be, if `value` is not plainly that. Else empty.
std::string_view WantedInstead(const JsonTree& value, const FieldDescriptor& field) {
  const auto fits = [&](auto number) { return absl::SimpleAtoi(value.text, &number); };
  switch (field.cpp_type()) {
    case FieldDescriptor::CPPTYPE_STRING:
      return value.kind == JsonTree::Kind::kString ? "" : "text in double quotes";
    case FieldDescriptor::CPPTYPE_BOOL:
      return value.kind == JsonTree::Kind::kBool ? "" : "true or false";
    case FieldDescriptor::CPPTYPE_INT32:
      return fits(int32_t{}) ? "" : "a whole number of 32 bits";
    case FieldDescriptor::CPPTYPE_UINT32:
      return fits(uint32_t{}) ? "" : "a whole number from 0 to 2^32 - 1";
    default:
      return fits(uint64_t{}) ? "" : "a whole number from 0 to 2^64 - 1";
  }
}

// Protobuf's parser joins a list that is given twice and drops a null, both without a word. If it
// has `failed`, this also looks for the value that it could not take.
absl::Status CheckFields(const JsonTree& json, const google::protobuf::Descriptor& type,
                         const std::string& where, bool failed) {
  if (json.kind != JsonTree::Kind::kObject) return Refusal(where, " must be a JSON object");
  std::set<const FieldDescriptor*> seen;
  for (const JsonTree& value : json.items) {
    const auto* field = type.FindFieldByName(value.key);
    if (field == nullptr) field = type.FindFieldByCamelcaseName(value.key);
    if (field == nullptr) {
      std::vector<std::string_view> known;
      known.reserve(type.field_count());
      for (int i = 0; i < type.field_count(); ++i) known.push_back(type.field(i)->name());
      return Refusal(where, " has the unknown field ", Quote(value.key), "; its fields are ",
                     absl::StrJoin(known, ", "));
    }
    const auto refuse = [&](std::string_view why) {
      return Refusal(Quote(field->name()), " in ", where, why);
    };
    if (!seen.insert(field).second) return refuse(" is given twice");
    if (!value.present()) return refuse(" is null; give a value or leave it out");
    if (field->is_repeated() != (value.kind == JsonTree::Kind::kList)) {
      return refuse(field->is_repeated() ? " must be a list, in [ ]" : " must not be a list");
    }
    int number = 0;
    for (const JsonTree& item :
         field->is_repeated() ? std::span(value.items) : std::span(&value, 1)) {
      if (field->message_type() == nullptr) {
        const std::string_view wanted = failed ? WantedInstead(item, *field) : "";
        if (wanted.empty()) continue;
        return refuse(absl::StrCat(" must be ", wanted, ", not ", item.Describe()));
      }
      std::string name = field->is_repeated()
                             ? absl::StrCat(absl::StripSuffix(field->name(), "s"), " ", ++number)
                             : Quote(field->name());
      if (&type != v1::Layout::descriptor()) absl::StrAppend(&name, " of ", where);
      WL_RETURN_IF_ERROR(CheckFields(item, *field->message_type(), name, failed));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckTemplate(const RE2& pattern, std::string_view field, const std::string& text) {
  if (text.empty()) return Refusal("its ", Quote(field), " is missing");
  std::string problem;
  if (pattern.CheckRewriteString(text, &problem)) return absl::OkStatus();
  return Refusal("its ", Quote(field), ", ", Quote(text), R"(, may have only \1 to \9, for the )",
                 Count(pattern.NumberOfCapturingGroups(), "group"), " of the pattern");
}

absl::Status CheckJoins(const v1::Rule& rule, const RE2& pattern) {
  if (!rule.rename().empty() || rule.has_concat() || rule.has_stack()) {
    WL_RETURN_IF_ERROR(CheckTemplate(pattern, "rename", rule.rename()));
  }
  if (rule.has_stack()) WL_RETURN_IF_ERROR(CheckTemplate(pattern, "index", rule.stack().index()));
  if (!rule.has_concat()) return absl::OkStatus();
  const auto& order = rule.concat().order();
  const size_t parts = std::set(order.begin(), order.end()).size();
  if (parts < 2 || std::cmp_not_equal(parts, order.size())) {
    return Refusal("its 'order' must list two or more parts, each once");
  }
  return CheckTemplate(pattern, "part", rule.concat().part());
}

absl::Status CheckAxes(const v1::Rule& rule, const RE2& pattern) {
  std::vector<std::string_view> axes;
  for (const v1::Split& split : rule.split()) {
    if (split.axes().empty()) return Refusal("a split names no 'axes'");
    axes.insert(axes.end(), split.axes().begin(), split.axes().end());
  }
  for (const v1::Place& place : rule.place()) {
    if (place.axis().empty() || place.at().empty()) return Refusal("a place needs 'axis' and 'at'");
    if (place.has_of() && (place.of() == 0 || place.of() > INT32_MAX)) {
      return Refusal("'of' must be from 1 to ", INT32_MAX);
    }
    for (const std::string& at : place.at()) WL_RETURN_IF_ERROR(CheckTemplate(pattern, "at", at));
    axes.push_back(place.axis());
  }
  std::ranges::sort(axes);
  const auto twice = std::ranges::adjacent_find(axes);
  return twice == axes.end() ? absl::OkStatus()
                             : Refusal("it uses the axis ", Quote(*twice), " twice");
}

absl::Status CheckSplits(const v1::Rule& rule) {
  uint64_t boxes = 1;
  for (const v1::Split& split : rule.split()) {
    if ((split.has_granule() && split.granule() == 0) ||
        (split.has_block() && split.block() == 0)) {
      return Refusal("'granule' and 'block' must be at least 1");
    }
    boxes *= std::max({1, split.segments_size(), rule.concat().order_size()});
    WL_RETURN_IF_ERROR(CheckLimit("it", boxes, kMaxBoxes, "combinations of segments"));
  }
  return absl::OkStatus();
}

// Adds the size of the rule's pattern to `steps`.
absl::Status CheckRule(const v1::Rule& rule, uint64_t& steps) {
  WL_RETURN_IF_ERROR(CheckLimit("it", rule.ByteSizeLong(), kMaxRuleBytes, "bytes"));
  if (rule.match().empty()) return Refusal("it has no 'match' pattern");
  const RE2 pattern(rule.match(), RE2::Quiet);
  if (pattern.ok()) steps += pattern.ProgramSize();
  if (pattern.error_code() == RE2::ErrorPatternTooLarge) steps = UINT64_MAX;
  WL_RETURN_IF_ERROR(CheckLimit("the layout", steps, kMaxPatternSteps, "steps in its patterns"));
  if (!pattern.ok()) {
    return Refusal("it is not an RE2 pattern: ", Printable(pattern.error()),
                   "; any text is written .*");
  }
  for (const auto& [field, given] : {std::pair("split", !rule.split().empty()),
                                     {"place", !rule.place().empty()},
                                     {"rename", !rule.rename().empty()},
                                     {"dtype", !rule.dtype().empty()}}) {
    if (rule.skip() && given) return Refusal("it has both 'skip' and '", field, "'; keep one");
  }
  WL_RETURN_IF_ERROR(ParseCastType(rule.dtype()).status());
  WL_RETURN_IF_ERROR(CheckJoins(rule, pattern));
  WL_RETURN_IF_ERROR(CheckAxes(rule, pattern));
  return CheckSplits(rule);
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
  WL_RETURN_IF_ERROR(CheckLimit("it", json.size(), kMaxLayoutBytes, "bytes"));
  WL_ASSIGN_OR_RETURN(const JsonTree root, ParseJsonTree(json));
  // A later version may have fields that this one does not know.
  if (uint64_t version = 0; absl::SimpleAtoi(root["version"].text, &version)) {
    WL_RETURN_IF_ERROR(CheckVersion(version));
  }
  WL_ASSIGN_OR_RETURN(const std::string text, DecodeText(std::string(json)));
  const ForkLock protobuf_reflection;
  v1::Layout layout;
  const bool failed = !google::protobuf::json::JsonStringToMessage(text, &layout).ok();
  WL_RETURN_IF_ERROR(CheckFields(root, *v1::Layout::descriptor(), "the layout", failed));
  if (failed) return Refusal("it has a value of the wrong type; see docs/layouts.md");
  WL_RETURN_IF_ERROR(CheckLayout(layout));
  return layout;
}

absl::Status CheckLayout(const v1::Layout& layout) {
  WL_RETURN_IF_ERROR(CheckVersion(layout.version()));
  WL_RETURN_IF_ERROR(CheckLimit("the layout", layout.rules_size(), kMaxRules, "rules"));
  WL_RETURN_IF_ERROR(CheckLimit("the layout", layout.optional_axes_size(), kMaxAxes, "axes"));
  uint64_t steps = 0;
  for (int i = 0; i < layout.rules_size(); ++i) {
    WL_RETURN_IF_ERROR(Annotate(CheckRule(layout.rules(i), steps), NameRule(layout, i)));
  }
  return absl::OkStatus();
}

std::string FormatLayout(const v1::Layout& layout) {
  const auto compact = [](const google::protobuf::Message& message) {
    const ForkLock protobuf_reflection;
    google::protobuf::json::PrintOptions options;
    options.preserve_proto_field_names = true;
    options.unquote_int64_if_possible = true;
    std::string json;
    CHECK_OK(google::protobuf::json::MessageToJsonString(message, &json, options));
    return Printable(json);
  };
  v1::Layout head = layout;
  head.set_version(kLayoutVersion);
  head.clear_rules();
  std::string text = absl::StrCat(absl::StripSuffix(compact(head), "}"), R"(,"rules":[)");
  for (int i = 0; i < layout.rules_size(); ++i) {
    absl::StrAppend(&text, i == 0 ? "\n  " : ",\n  ", compact(layout.rules(i)));
  }
  return text + "\n]}\n";
}

std::string NameRule(const v1::Layout& layout, int index) {
  return absl::StrCat("rule ", index + 1, " (", Quote(layout.rules(index).match()), ")");
}

}  // namespace weightlift
