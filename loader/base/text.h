// Numbers and names as people read and write them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace weightlift {

// "137 B", "512 KiB", "2.30 GiB".
std::string FormatBytes(uint64_t bytes);

// Reads "4096", "512M", "1.5GiB". K, M, G and T are powers of 1024, with or without "i" and "B".
absl::StatusOr<uint64_t> ParseBytes(std::string_view text);

// "1 file", "3 files".
std::string Count(uint64_t count, std::string_view noun);

// `text` with control characters escaped, so that a name from a file cannot drive a terminal.
std::string Printable(std::string_view text);

// Printable, in single quotes, and shortened if it is very long.
std::string Quote(std::string_view text);

}  // namespace weightlift
