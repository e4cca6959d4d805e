// The weight files of a save: which tensors each has, and their text.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "loader/checkpoint/save_record.h"
#include "loader/save/merge.h"

namespace weightlift {

// One weight file.
struct SavedFile {
  // Their numbers, in the file's order: the widest elements first, so that all are aligned.
  std::vector<size_t> tensors;
  uint64_t data_bytes = 0;
};

// Files of about equal size, with the tensors in their order. A file has at most `most_bytes` of
// data, unless one tensor is larger. A large checkpoint gets enough to keep `writers` busy.
std::vector<SavedFile> DivideIntoFiles(std::span<const SavedTensor> tensors, uint64_t most_bytes,
                                       size_t writers);

// With its length in front, and padded to 8 bytes.
std::string HeaderOf(const SavedFile& file, std::span<const SavedTensor> tensors,
                     std::string_view format, std::string_view save_id);

// `names` are those of `files`.
std::string IndexOf(std::span<const SavedFile> files, std::span<const std::string> names,
                    std::span<const SavedTensor> tensors, const SaveRecord& record);

}  // namespace weightlift
