// The chunk header in a message's label, and the checksum that covers it and the payload.
#pragma once

#include <cstdint>

#include "loader/plan/relays.h"
#include "transport/transport.h"

namespace weightlift {

// The identity of a message's payload: one host's Chunk of one block of one source.
struct ChunkHeader {
  uint64_t load = 0;
  uint64_t block = 0;
  uint32_t source_id = 0;
  uint32_t host = 0;
  // The takers that this host is to pass it on to.
  Branch branch;
};

Label EncodeChunkHeader(const ChunkHeader& chunk_header, uint64_t payload_checksum);

// What the label claims, unchecked.
ChunkHeader DecodeChunkHeader(const Label& label);

// Whether neither label nor payload has changed since EncodeChunkHeader.
bool IsIntact(const Label& label, uint64_t payload_checksum);

}  // namespace weightlift
