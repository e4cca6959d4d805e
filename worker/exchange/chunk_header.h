// What a message's label says, and the check that covers it and the payload.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/crc/crc32c.h"
#include "transport/transport.h"

namespace weightlift {

// A message holds one host's Parcel of one block of one supply.
struct Envelope {
  uint64_t load = 0;
  uint64_t block = 0;
  uint32_t supply = 0;
  uint32_t host = 0;
};

using Fragments = std::span<const std::span<const std::byte>>;

absl::crc32c_t CrcOf(Fragments payload);

Label Seal(const Envelope& envelope, absl::crc32c_t payload_crc);

// What the label claims, unchecked.
Envelope EnvelopeIn(const Label& label);

// Whether neither has changed since Seal.
bool IsIntact(const Label& label, Fragments payload);

}  // namespace weightlift
