// Numbers and names as people read and write them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace weightlift {

// "137 B", "512 KiB", "2.30 GiB".
std::string FormatBytes(uint64_t bytes);

// "3.61 GB/s", in powers of ten as storage is rated.
std::string FormatRate(double bytes_per_second);

// Reads "4096", "512M", "1.5GiB". K, M, G and T are powers of 1024, with or without "i" and "B".
absl::StatusOr<uint64_t> ParseBytes(std::string_view text);

// "1 file", "3 files".
std::string Count(uint64_t count, std::string_view noun);

// "a, b, c", or for many "a, b, c, d, e, f, g, h and 12 more".
std::string ListSome(const std::vector<std::string>& items);

// `text` with control characters and invalid UTF-8 escaped, so that a name from a file can neither
// drive a terminal nor spoil a message.
std::string Printable(std::string_view text);

// Printable, in single quotes, and shortened if it is very long.
std::string Quote(std::string_view text);

}  // namespace weightlift
