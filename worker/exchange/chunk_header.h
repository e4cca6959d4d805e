// The chunk header in a message's label, and the checksum that covers it and the payload.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/crc/crc32c.h"
#include "transport/transport.h"

namespace weightlift {

// The identity of a message's payload: one host's Chunk of one block of one source.
struct ChunkHeader {
  uint64_t load = 0;
  uint64_t block = 0;
  uint32_t source_id = 0;
  uint32_t host = 0;
};

using Fragments = std::span<const std::span<const std::byte>>;

absl::crc32c_t CrcOf(Fragments payload);

Label EncodeChunkHeader(const ChunkHeader& chunk_header, absl::crc32c_t payload_crc);

// What the label claims, unchecked.
ChunkHeader DecodeChunkHeader(const Label& label);

// Whether neither label nor payload has changed since EncodeChunkHeader.
bool IsIntact(const Label& label, Fragments payload);

}  // namespace weightlift
