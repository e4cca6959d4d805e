// Reads and validates the header of one safetensors file.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/checkpoint/json.h"
#include "loader/storage/storage.h"

namespace weightlift {

// The reads that a scan or a verification keeps in flight. They wait on storage, not on a core.
inline constexpr int kConcurrentReads = 16;

// The header of one file, once it has been validated.
struct Header {
  // The tensors, with unique names, in the order of their bytes. Those have no hole or overlap.
  std::vector<Entry> entries;
  // The size and the hash of the length field and the JSON.
  uint64_t bytes = 0;
  uint64_t hash = 0;
  // How many bytes follow the last tensor.
  uint64_t trailing_bytes = 0;
  // Names that were declared in differing ways. The last counts, as in the reference reader.
  std::vector<std::string> redeclared;
  // The header's __metadata__, if ReadHeader was asked to keep it.
  std::map<std::string, std::string> metadata;
  // The id of the save of ours that wrote it, or empty.
  std::string save_id;
};

// A good file takes two reads. A bad one is INVALID_ARGUMENT, with its path, cause and cure.
// Large headers take turns, so memory is bounded however many threads call this.
absl::StatusOr<Header> ReadHeader(const File& file, bool keep_metadata);

// What Header::hash would be for a header of `header_bytes`, which lie within the file.
absl::StatusOr<uint64_t> HashHeader(const File& file, uint64_t header_bytes);

// `bytes` of the file from `offset`, with kJsonPadding to spare.
absl::StatusOr<std::string> ReadText(const File& file, uint64_t offset, uint64_t bytes);

}  // namespace weightlift
