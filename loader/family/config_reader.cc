#include "loader/family/config_reader.h"

#include <algorithm>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "loader/checkpoint/messages.h"

namespace weightlift {
namespace {

// The product of two cannot overflow.
constexpr uint64_t kMaxSize = uint64_t{1} << 31;

}  // namespace

bool IsOneOf(const JsonTree& setting, const JsonTree& value) {
  const auto equals = [&](const JsonTree& one) {
    return one.kind == setting.kind && absl::EqualsIgnoreCase(one.text, setting.text);
  };
  return value.kind == JsonTree::Kind::kList ? std::ranges::any_of(value.items, equals)
                                             : equals(value);
}

ConfigReader ConfigReader::With(const Sizes& sizes) const {
  ConfigReader reader = *this;
  reader.replaced_ = &sizes;
  return reader;
}

const JsonTree& ConfigReader::Given(std::string_view name) const {
  const JsonTree* value = &object_;
  for (const std::string_view step : absl::StrSplit(name, '.')) value = &(*value)[step];
  return *value;
}

bool ConfigReader::Holds(const JsonTree& condition) const {
  return IsOneOf(Given(condition.key), condition);
}

absl::StatusOr<bool> ConfigReader::Flag(std::string_view name) const {
  const JsonTree& value = Given(name);
  if (!value.present()) return data_["defaults"][name].is_true();
  if (value.kind == JsonTree::Kind::kBool) return value.is_true();
  return Refusal("gives ", Path(name), " as ", value.Describe(), ", not true or false");
}

absl::StatusOr<uint64_t> ConfigReader::Size(std::string_view formula, uint64_t least) const {
  const std::vector<std::string_view> words = absl::StrSplit(formula, ' ');
  CHECK(words.size() % 2 == 1) << formula;
  WL_ASSIGN_OR_RETURN(uint64_t size, Term(words[0], least));
  for (size_t i = 1; i < words.size(); i += 2) {
    WL_ASSIGN_OR_RETURN(const uint64_t term, Term(words[i + 1], words[i] == "/" ? 1 : least));
    if (words[i] == "*") {
      size *= term;
    } else if (words[i] == "+") {
      size += term;
    } else {
      CHECK(words[i] == "/" && term > 0) << formula;
      size /= term;
    }
    if (size < least || size > kMaxSize) {
      return Refusal("makes ", formula, " ", size, ", which is out of range");
    }
  }
  return size;
}

absl::StatusOr<uint64_t> ConfigReader::Term(std::string_view name, uint64_t least) const {
  uint64_t size = 0;
  if (absl::SimpleAtoi(name, &size)) return size;
  if (replaced_ != nullptr) {
    if (const auto found = replaced_->find(name); found != replaced_->end()) return found->second;
  }
  if (const JsonTree& own = data_["values"][name]; own.present()) return Size(own.text, least);
  const JsonTree& value = Given(name);
  if (!value.present()) {
    const JsonTree& fallback = data_["defaults"][name];
    return fallback.present() ? Size(fallback.text, least) : Refusal("has no ", Path(name));
  }
  if (value.kind != JsonTree::Kind::kNumber || !absl::SimpleAtoi(value.text, &size) ||
      size < least || size > kMaxSize) {
    return Refusal("gives ", Path(name), " as ", value.Describe(), ", not a whole number from ",
                   least, " to 2^31");
  }
  return size;
}

std::string ConfigReader::Path(std::string_view name) const {
  return absl::StrCat(object_.key, object_.key.empty() ? "" : ".", name);
}

}  // namespace weightlift
