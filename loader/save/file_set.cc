#include "loader/save/file_set.h"

#include <algorithm>
#include <functional>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/json_tree.h"
#include "base/units.h"

namespace weightlift {
namespace {

// Less is not worth a file of its own.
constexpr uint64_t kLeastBytesOfAWriter = 128 * kMiB;
// So that no header comes near the format's limit.
constexpr size_t kMostTensorsOfAFile = 20'000;

}  // namespace

std::vector<SavedFile> DivideIntoFiles(std::span<const SavedTensor> tensors, uint64_t most_bytes,
                                       size_t writers) {
  uint64_t total = 0;
  for (const SavedTensor& tensor : tensors) total += tensor.bytes();
  const uint64_t busy = std::clamp<uint64_t>(total / kLeastBytesOfAWriter, 1, writers);
  const uint64_t count = CeilDiv(std::max<uint64_t>(CeilDiv(total, most_bytes), 1), busy) * busy;
  const uint64_t share = CeilDiv(total, count);
  std::vector<SavedFile> files(1);
  uint64_t done = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const uint64_t bytes = tensors[i].bytes();
    const SavedFile& last = files.back();
    const bool has_share = files.size() < count && done + bytes / 2 > files.size() * share;
    if (!last.tensors.empty() && (has_share || last.data_bytes + bytes > most_bytes ||
                                  last.tensors.size() == kMostTensorsOfAFile)) {
      files.emplace_back();
    }
    files.back().tensors.push_back(i);
    files.back().data_bytes += bytes;
    done += bytes;
  }
  for (SavedFile& file : files) {
    std::ranges::stable_sort(file.tensors, std::greater(),
                             [&](size_t i) { return tensors[i].element_bytes(); });
  }
  return files;
}

std::string HeaderOf(const SavedFile& file, std::span<const SavedTensor> tensors,
                     std::string_view format, std::string_view save_id) {
  std::string json = absl::StrCat(R"({"__metadata__":{"format":)", JsonString(format), ",",
                                  JsonString(kSaveIdKey), ":", JsonString(save_id), "}");
  uint64_t at = 0;
  for (const size_t i : file.tensors) {
    const SavedTensor& tensor = tensors[i];
    Dims shape = tensor.shape;
    if (tensor.stored == DType::kF4) shape.back() *= 2;
    absl::StrAppend(&json, ",", JsonString(tensor.name), R"(:{"dtype":")", DTypeName(tensor.stored),
                    R"(","shape":[)", absl::StrJoin(shape, ","), R"(],"data_offsets":[)", at, ",",
                    at + tensor.bytes(), "]}");
    at += tensor.bytes();
  }
  json += '}';
  json.resize(CeilDiv(json.size(), 8) * 8, ' ');
  std::string length;
  for (int shift = 0; shift < 64; shift += 8) length += static_cast<char>(json.size() >> shift);
  return length + json;
}

std::string IndexOf(std::span<const SavedFile> files, std::span<const std::string> names,
                    std::span<const SavedTensor> tensors, const SaveRecord& record) {
  std::map<std::string_view, std::string_view> weight_map;
  uint64_t total = 0;
  for (size_t i = 0; i < files.size(); ++i) {
    total += files[i].data_bytes;
    for (const size_t tensor : files[i].tensors) weight_map[tensors[tensor].name] = names[i];
  }
  const auto quoted = [](std::string* out, std::string_view text) { *out += JsonString(text); };
  return absl::StrCat(
      "{\n  \"metadata\": {\n    \"total_size\": ", total, "\n  },\n  ", JsonString(kRecordKey),
      ": ", record.ToJson(), ",\n  \"weight_map\": {\n    ",
      absl::StrJoin(weight_map, ",\n    ", absl::PairFormatter(quoted, ": ", quoted)),
      "\n  }\n}\n");
}

}  // namespace weightlift
