#include "worker/exchange/chunk_header.h"

#include <bit>

#include "worker/exchange/checksum.h"

namespace weightlift {
namespace {

// The wire layout of a Label.
struct WireLabel {
  ChunkHeader chunk_header;
  // Of the header, seeded with the payload's, so that a payload for many hosts is summed once.
  uint64_t checksum = 0;
};

static_assert(std::has_unique_object_representations_v<WireLabel>);
static_assert(std::endian::native == std::endian::little);

}  // namespace

Label EncodeChunkHeader(const ChunkHeader& chunk_header, uint64_t payload_checksum) {
  return std::bit_cast<Label>(WireLabel{
      chunk_header, XXH3_64bits_withSeed(&chunk_header, sizeof(chunk_header), payload_checksum)});
}

ChunkHeader DecodeChunkHeader(const Label& label) {
  return std::bit_cast<WireLabel>(label).chunk_header;
}

bool IsIntact(const Label& label, uint64_t payload_checksum) {
  return EncodeChunkHeader(DecodeChunkHeader(label), payload_checksum) == label;
}

}  // namespace weightlift
