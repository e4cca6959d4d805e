// The changed elements of a chunk: for each, a varint of how many are skipped, and its new bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace weightlift {

// False if it would take over half of the chunk. The two are equally long, and `element_bytes` is
// 1, 2, 4 or 8.
bool EncodeDelta(std::span<const std::byte> base, std::span<const std::byte> next,
                 uint32_t element_bytes, std::vector<std::byte>& delta);

// False if it is malformed, in which case some of it may have been applied.
bool ApplyDelta(std::span<const std::byte> delta, uint32_t element_bytes,
                std::span<std::byte> chunk);

}  // namespace weightlift
