// Writes safetensors files for tests.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/testing.h"
#include "loader/checkpoint/dims.h"
#include "loader/checkpoint/dtype.h"

namespace weightlift {

// A tensor to write, with its data.
struct TestTensor {
  // Goes into the JSON as it is.
  std::string name;
  DType dtype = DType::kU8;
  Dims shape;
  std::string bytes;
};

// A file of this header, neither checked nor padded, and this data.
inline std::string FrameSafetensors(std::string_view json, std::string_view data) {
  std::string length;
  for (int i = 0; i < 8; ++i) length += static_cast<char>(uint64_t{json.size()} >> (8 * i));
  return absl::StrCat(length, json, data);
}

// A file with the tensors' bytes in the order given. `metadata` is JSON, or empty for none.
inline std::string EncodeSafetensors(const std::vector<TestTensor>& tensors,
                                     std::string_view metadata = "") {
  std::vector<std::string> fields;
  if (!metadata.empty()) fields.push_back(absl::StrCat(R"("__metadata__":)", metadata));
  std::string data;
  for (const TestTensor& tensor : tensors) {
    fields.push_back(absl::StrCat("\"", tensor.name, R"(":{"dtype":")", DTypeName(tensor.dtype),
                                  R"(","shape":)", FormatDims(tensor.shape), R"(,"data_offsets":)",
                                  FormatDims({data.size(), data.size() + tensor.bytes.size()}),
                                  "}"));
    data += tensor.bytes;
  }
  std::string json = absl::StrCat("{", absl::StrJoin(fields, ","), "}");
  json.append((8 - json.size() % 8) % 8, ' ');
  return FrameSafetensors(json, data);
}

// Returns the file's path.
inline std::string WriteSafetensors(const ScratchFolder& folder, std::string_view name,
                                    const std::vector<TestTensor>& tensors) {
  return folder.Write(name, EncodeSafetensors(tensors));
}

}  // namespace weightlift
