// Where published hashes are found, and which local files have matched theirs.
#pragma once

#include <string>
#include <string_view>

#include "loader/storage/storage.h"

namespace weightlift {

// Whether it has 40 or 64 lower-case hexadecimal digits.
bool IsHexHash(std::string_view text);

// The hash that names the blob which `path` is a link to, as in a Hugging Face cache.
PublishedHash HashOfLinkedBlob(const std::string& path);

// The store's hash of the file, or else the one that its index has `recorded`, which may be empty.
PublishedHash HashToCheck(Storage& storage, const File& file, std::string_view recorded);

// Whether this version of the file's local copy has matched `hash` before.
bool HasPassed(const File& file, const PublishedHash& hash);
// Does nothing for a file with no local copy, or one that could change unnoticed.
void RememberPassed(const File& file, const PublishedHash& hash);

}  // namespace weightlift
