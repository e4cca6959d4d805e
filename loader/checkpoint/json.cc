#include "loader/checkpoint/json.h"

#include <simdjson.h>

#include <algorithm>
#include <array>
#include <new>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/ascii.h"
#include "base/json_tree.h"
#include "base/limits.h"
#include "base/status.h"
#include "loader/checkpoint/messages.h"
#include "loader/checkpoint/save_record.h"

namespace weightlift {
namespace {

namespace od = simdjson::ondemand;

static_assert(kJsonPadding >= simdjson::SIMDJSON_PADDING);

using FieldVisitor = absl::FunctionRef<absl::Status(std::string_view key, od::value value)>;

absl::Status Check(simdjson::error_code error) {
  if (error == simdjson::SUCCESS) return absl::OkStatus();
  if (error == simdjson::MEMALLOC) throw std::bad_alloc();  // As any other allocation would.
  return Refusal("it is not valid JSON");
}

// `source` is a document or a value.
template <typename Source>
absl::Status ForEachField(Source& source, std::string_view what, FieldVisitor visit) {
  od::object object;
  const simdjson::error_code error = source.get_object().get(object);
  if (error == simdjson::INCORRECT_TYPE) return Refusal(what, " is not a JSON object");
  WL_RETURN_IF_ERROR(Check(error));
  for (auto field : object) {
    std::string_view key;
    od::value value;
    WL_RETURN_IF_ERROR(Check(field.unescaped_key().get(key)));
    WL_RETURN_IF_ERROR(Check(field.value().get(value)));
    WL_RETURN_IF_ERROR(visit(key, value));
  }
  return absl::OkStatus();
}

absl::Status VisitRoot(std::string& text, FieldVisitor visit) {
  text.reserve(text.size() + kJsonPadding);
  od::parser parser;
  od::document document;
  WL_RETURN_IF_ERROR(
      Check(parser.iterate(text.data(), text.size(), text.size() + kJsonPadding).get(document)));
  WL_RETURN_IF_ERROR(ForEachField(document, "it", visit));
  return Check(document.at_end() ? simdjson::SUCCESS : simdjson::TRAILING_CONTENT);
}

// The fast parser cannot say where it stopped, and takes some bad syntax for a value of the wrong
// type. So after a failure, and only then, the text is checked again.
absl::Status ForEachRootField(std::string& text, FieldVisitor visit) {
  absl::Status status = VisitRoot(text, visit);
  if (!status.ok() && !IsOverLimit(status)) WL_RETURN_IF_ERROR(CheckJsonSyntax(text));
  return status;
}

bool IsNull(od::value value) {
  bool null = false;
  return value.is_null().get(null) == simdjson::SUCCESS && null;
}

// Skips a value that means nothing here. Left alone, the parser would pass over any nesting in it.
absl::Status Ignore(od::value value, uint64_t depth) {
  std::string_view json = value.raw_json_token();
  if (!json.starts_with('[') && !json.starts_with('{')) return absl::OkStatus();
  WL_RETURN_IF_ERROR(Check(value.raw_json().get(json)));
  return CheckJsonSyntax(json, depth);
}

// Checks the limits before the tensor `name` is added to that many `tensors`.
absl::Status CheckRoomFor(std::string_view name, size_t tensors) {
  WL_RETURN_IF_ERROR(CheckLimit("it", tensors + 1, kMaxTensors, "tensors"));
  if (name.size() <= kMaxNameBytes) return absl::OkStatus();
  return CheckLimit("the name " + Quote(name), name.size(), kMaxNameBytes, "bytes");
}

absl::Status ReadNumbers(od::value value, std::string_view what, Dims& numbers) {
  od::array array;
  if (value.get_array().get(array) != simdjson::SUCCESS) return Refusal(what, " is not a list");
  for (auto item : array) {
    od::value element;
    WL_RETURN_IF_ERROR(Check(item.get(element)));
    WL_RETURN_IF_ERROR(CheckLimit(what, numbers.size() + 1, kMaxDimensions, "dimensions"));
    const std::string_view token = element.raw_json_token();
    if (element.get_uint64().get(numbers.emplace_back()) != simdjson::SUCCESS) {
      return Refusal(what, " holds ", Quote(absl::StripAsciiWhitespace(token)),
                     ", which is not a whole number from 0 to 2^64 - 1");
    }
  }
  return absl::OkStatus();
}

// A reader of one tensor's declaration, which fills an Entry field by field.
class EntryReader {
 public:
  explicit EntryReader(Entry& entry) : entry_(entry) {}

  absl::Status Read(od::value value) {
    od::array array;
    // The reference reader also takes the fields as a list, in this order.
    if (value.raw_json_token().starts_with('[')) {
      WL_RETURN_IF_ERROR(Check(value.get_array().get(array)));
      size_t i = 0;
      for (auto item : array) {
        od::value element;
        WL_RETURN_IF_ERROR(Check(item.get(element)));
        if (i == kFields.size()) return Refusal("it is not a JSON object");
        WL_RETURN_IF_ERROR(Field(kFields[i++], element));
      }
    } else {
      WL_RETURN_IF_ERROR(ForEachField(value, "it", [this](std::string_view key, od::value field) {
        return Field(key, field);
      }));
    }
    for (size_t i = 0; i < kFields.size(); ++i) {
      if (!seen_[i]) return Refusal("it has no ", kFields[i]);
    }
    return absl::OkStatus();
  }

 private:
  static constexpr std::array<std::string_view, 3> kFields = {"dtype", "shape", "data_offsets"};

  absl::Status Field(std::string_view key, od::value value) {
    const size_t i = std::ranges::find(kFields, key) - kFields.begin();
    if (i == kFields.size()) return Ignore(value, 2);
    if (std::exchange(seen_[i], true)) return Refusal("it gives its ", key, " twice");
    if (key == "dtype") return ReadDType(value);
    if (key == "shape") return ReadNumbers(value, key, entry_.shape);
    Dims offsets;
    WL_RETURN_IF_ERROR(ReadNumbers(value, key, offsets));
    if (offsets.size() != 2) return Refusal("data_offsets does not hold two numbers");
    entry_.begin = offsets[0];
    entry_.end = offsets[1];
    return absl::OkStatus();
  }

  absl::Status ReadDType(od::value value) {
    std::string_view name;
    if (value.get_string().get(name) != simdjson::SUCCESS) return Refusal("dtype is not a string");
    const std::optional<DType> dtype = ParseDType(name);
    if (!dtype) return Refusal("its dtype ", Quote(name), " is unknown");
    entry_.dtype = *dtype;
    return absl::OkStatus();
  }

  Entry& entry_;
  std::array<bool, kFields.size()> seen_ = {};
};

constexpr std::string_view kShardingKey = "DCP_SHARDING_INFO";

absl::Status ReadMetadata(od::value metadata, std::optional<std::string>& sharding,
                          std::map<std::string, std::string>* kept, std::string* save_id) {
  if (IsNull(metadata)) return absl::OkStatus();
  return ForEachField(metadata, "__metadata__", [&](std::string_view key, od::value value) {
    std::string_view text;
    if (value.get_string().get(text) != simdjson::SUCCESS) {
      return Refusal("the __metadata__ value ", Quote(key), " is not a string");
    }
    if (key == kShardingKey) sharding = text;
    if (key == kSaveIdKey && save_id != nullptr) *save_id = text;
    if (kept != nullptr) (*kept)[std::string(key)] = text;
    return absl::OkStatus();
  });
}

// `sharding` reads {"NAME": {"saved_offsets": [...]}, ...}.
absl::Status ReadOrigins(std::string& sharding, std::vector<Entry>& entries) {
  absl::flat_hash_map<std::string, Dims> origins;
  WL_RETURN_IF_ERROR(ForEachRootField(sharding, [&](std::string_view name, od::value record) {
    WL_RETURN_IF_ERROR(CheckRoomFor(name, origins.size()));
    const absl::Status status = ForEachField(record, "it", [&](std::string_view key, od::value v) {
      return key == "saved_offsets" ? ReadNumbers(v, key, origins[name]) : Ignore(v, 2);
    });
    return status.ok() ? status : Annotate(status, absl::StrCat("tensor ", Quote(name)));
  }));
  for (Entry& entry : entries) {
    const auto found = origins.find(entry.name);
    if (found != origins.end()) entry.origin = found->second;
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<Entry>> ParseHeaderJson(std::string text,
                                                   std::map<std::string, std::string>* metadata,
                                                   std::string* save_id) {
  std::vector<Entry> entries;
  // Few entries take less text than this. The cap keeps a header of padding from costing memory.
  entries.reserve(std::min<size_t>(text.size() / 96, 100'000));
  std::optional<std::string> sharding;
  WL_RETURN_IF_ERROR(ForEachRootField(text, [&](std::string_view key, od::value value) {
    if (key == "__metadata__") return ReadMetadata(value, sharding, metadata, save_id);
    WL_RETURN_IF_ERROR(CheckRoomFor(key, entries.size()));
    Entry& entry = entries.emplace_back();
    entry.name = key;
    const absl::Status status = EntryReader(entry).Read(value);
    return status.ok() ? status : Annotate(status, absl::StrCat("tensor ", Quote(key)));
  }));
  if (sharding) WL_RETURN_IF_ERROR(Annotate(ReadOrigins(*sharding, entries), kShardingKey));
  return entries;
}

absl::StatusOr<IndexJson> ParseIndexJson(std::string text) {
  IndexJson index;
  WL_RETURN_IF_ERROR(ForEachRootField(text, [&](std::string_view key, od::value value) {
    if (key == "metadata" && value.raw_json_token().starts_with('{')) {
      return ForEachField(value, key, [&](std::string_view name, od::value field) {
        uint64_t size = 0;
        if (name != "total_size" || field.get_uint64().get(size) != simdjson::SUCCESS) {
          return Ignore(field, 2);
        }
        index.total_size = size;
        return absl::OkStatus();
      });
    }
    if (std::string_view json; key == kRecordKey && value.raw_json_token().starts_with('{')) {
      WL_RETURN_IF_ERROR(Check(value.raw_json().get(json)));
      index.record = json;
      return CheckJsonSyntax(json, 1);
    }
    if (key != "weight_map") return Ignore(value, 1);
    if (index.weight_map) return Refusal("it gives weight_map twice");
    auto& weight_map = index.weight_map.emplace();
    return ForEachField(value, key, [&](std::string_view tensor, od::value field) {
      std::string_view file;
      if (field.get_string().get(file) != simdjson::SUCCESS) {
        return Refusal("the file of tensor ", Quote(tensor), " is not a string");
      }
      WL_RETURN_IF_ERROR(CheckRoomFor(tensor, weight_map.size()));
      weight_map.emplace_back(tensor, file);
      return absl::OkStatus();
    });
  }));
  return index;
}

}  // namespace weightlift
