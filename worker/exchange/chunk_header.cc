#include "worker/exchange/chunk_header.h"

#include <bit>
#include <string_view>

namespace weightlift {
namespace {

// The wire layout of a Label.
struct WireLabel {
  ChunkHeader chunk_header;
  // Covers the payload and then the header, so that a payload for many hosts is summed once.
  uint64_t crc = 0;
};

static_assert(std::has_unique_object_representations_v<WireLabel>);
static_assert(std::endian::native == std::endian::little);

absl::crc32c_t Extend(absl::crc32c_t crc, std::span<const std::byte> bytes) {
  return absl::ExtendCrc32c(crc, {reinterpret_cast<const char*>(bytes.data()), bytes.size()});
}

}  // namespace

absl::crc32c_t CrcOf(Fragments payload) {
  absl::crc32c_t crc{0};
  for (const std::span<const std::byte> fragment : payload) crc = Extend(crc, fragment);
  return crc;
}

Label EncodeChunkHeader(const ChunkHeader& chunk_header, absl::crc32c_t payload_crc) {
  const absl::crc32c_t crc = Extend(payload_crc, std::as_bytes(std::span(&chunk_header, 1)));
  return std::bit_cast<Label>(WireLabel{chunk_header, static_cast<uint32_t>(crc)});
}

ChunkHeader DecodeChunkHeader(const Label& label) {
  return std::bit_cast<WireLabel>(label).chunk_header;
}

bool IsIntact(const Label& label, Fragments payload) {
  return EncodeChunkHeader(DecodeChunkHeader(label), CrcOf(payload)) == label;
}

}  // namespace weightlift
