#include "loader/checkpoint/header.h"

#include <pthread.h>
#include <xxhash.h>

#include <algorithm>
#include <bit>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/units.h"
#include "loader/checkpoint/formats.h"
#include "loader/checkpoint/messages.h"
#include "loader/checkpoint/tiling.h"

namespace weightlift {
namespace {

// Large headers are read one at a time. A forked child has none of the threads that were at it.
constinit std::mutex large_header;
[[gnu::constructor]] void FreeLargeHeaderInChildren() {
  pthread_atfork(nullptr, nullptr, [] { std::construct_at(&large_header); });
}

static_assert(std::endian::native == std::endian::little);

constexpr uint64_t kLengthBytes = 8;
constexpr uint64_t kBlockBytes = kMiB;

// Hashes block by block, each seeded with the last, so that HashHeader needs little memory.
uint64_t ExtendHash(uint64_t hash, std::string_view bytes) {
  for (size_t at = 0; at < bytes.size(); at += kBlockBytes) {
    const std::string_view block = bytes.substr(at, kBlockBytes);
    hash = XXH3_64bits_withSeed(block.data(), block.size(), hash);
  }
  return hash;
}

// The refusal of a file whose header could not be found or parsed: as another kind of file if it is
// one, and else for `cause`.
absl::Status RefuseUnparsed(const File& file, std::string_view cause) {
  WL_ASSIGN_OR_RETURN(const std::string start,
                      ReadText(file, 0, std::min<uint64_t>(file.size(), kSniffBytes)));
  const std::string path = Printable(file.path());
  // No text has the zeros that end a length field, and hardly another format has them before '{'.
  const bool ours = start.size() > 8 && start.compare(5, 4, "\0\0\0{", 4) == 0;
  if (!ours) {
    if (const std::optional<std::string> other = ExplainContent(start, file.remote())) {
      return Refusal(path, " is not a safetensors file: ", *other);
    }
    if (start.size() > 8 && start.find('\0') == std::string::npos &&
        absl::StrContains(start, '{')) {
      return Refusal(path, " is not a safetensors file: it is JSON",
                     QuoteStart(start, file.remote()),
                     "; if that is a server's error reply, download the file again, and if it is "
                     "an index, give it a name that ends in .json");
    }
  }
  return Refusal(path, cause);
}

absl::StatusOr<uint64_t> ReadJsonLength(const File& file) {
  if (file.size() < kLengthBytes) {
    return RefuseUnparsed(file, absl::StrCat(" is truncated: it has ", Count(file.size(), "byte"),
                                             ", too few for a header's length", kFetchAgain));
  }
  uint64_t length = 0;
  WL_RETURN_IF_ERROR(file.ReadInto(0, std::as_writable_bytes(std::span(&length, 1))));
  if (length > kMaxHeaderBytes) {
    return RefuseUnparsed(
        file,
        absl::StrCat(" is corrupt or not a safetensors file: it declares a header of ", length,
                     " bytes, over the format's limit of 100 MB; download it again, or save "
                     "it as several files"));
  }
  if (const uint64_t left = file.size() - kLengthBytes; length > left) {
    return RefuseUnparsed(file,
                          absl::StrCat(" is truncated: it ends within its header, which lacks ",
                                       Count(length - left, "byte"), kFetchAgain));
  }
  return length;
}

void KeepLastDeclarations(Header& header) {
  std::vector<Entry>& entries = header.entries;
  absl::flat_hash_map<std::string_view, size_t> latest;
  latest.reserve(entries.size());
  std::vector<bool> outdated(entries.size());
  for (size_t i = 0; i < entries.size(); ++i) {
    const Entry& entry = entries[i];
    const auto [slot, fresh] = latest.try_emplace(entry.name, i);
    if (fresh) continue;
    const Entry& old = entries[slot->second];
    if (old.dtype != entry.dtype || old.shape != entry.shape || old.begin != entry.begin) {
      header.redeclared.push_back(entry.name);
    }
    outdated[std::exchange(slot->second, i)] = true;
  }
  if (latest.size() == entries.size()) return;
  std::vector<Entry> kept;
  for (size_t i = 0; i < entries.size(); ++i) {
    if (!outdated[i]) kept.push_back(std::move(entries[i]));
  }
  entries = std::move(kept);
}

absl::Status CheckEntry(const Entry& entry) {
  if (entry.end < entry.begin) return Refusal("its data_offsets end before they begin");
  const auto shape = [&] {
    return absl::StrCat("its shape ", FormatDims(entry.shape), " of ", DTypeName(entry.dtype));
  };
  const std::optional<uint64_t> bits = CheckedBits(entry.dtype, entry.shape);
  if (!bits) return Refusal("the size of ", shape(), " overflows");
  if (*bits % 8 != 0) return Refusal(shape(), " is ", *bits, " bits, not a whole number of bytes");
  if (*bits / 8 != entry.end - entry.begin) {
    return Refusal(shape(), " needs ", Count(*bits / 8, "byte"), ", but its data_offsets span ",
                   entry.end - entry.begin);
  }
  return absl::OkStatus();
}

// Sorts the entries and returns the size of their data.
absl::StatusOr<uint64_t> CheckEntries(Header& header) {
  const auto range = [](const Entry& entry) { return std::pair(entry.begin, entry.end); };
  if (!std::ranges::is_sorted(header.entries, {}, range)) {
    std::ranges::sort(header.entries, {}, range);
  }
  uint64_t end = 0;
  std::string_view previous;
  for (const Entry& entry : header.entries) {
    if (const absl::Status status = CheckEntry(entry); !status.ok()) {
      return Annotate(status, absl::StrCat("tensor ", Quote(entry.name)));
    }
    if (entry.begin < end) {
      return Refusal("the bytes of tensors ", Quote(previous), " and ", Quote(entry.name),
                     " overlap");
    }
    if (entry.begin > end) {
      return Refusal("there is a hole of ", Count(entry.begin - end, "byte"), " before tensor ",
                     Quote(entry.name));
    }
    end = entry.end;
    previous = entry.name;
  }
  return end;
}

}  // namespace

absl::StatusOr<std::string> ReadText(const File& file, uint64_t offset, uint64_t bytes) {
  std::string text;
  text.reserve(bytes + kJsonPadding);
  text.resize(bytes);
  if (bytes > 0) WL_RETURN_IF_ERROR(file.ReadInto(offset, std::as_writable_bytes(std::span(text))));
  return text;
}

absl::StatusOr<Header> ReadHeader(const File& file, bool keep_metadata) {
  WL_ASSIGN_OR_RETURN(const uint64_t length, ReadJsonLength(file));
  std::unique_lock turn(large_header, std::defer_lock);
  if (length > kBlockBytes) turn.lock();

  WL_ASSIGN_OR_RETURN(std::string json, ReadText(file, kLengthBytes, length));
  Header header = {.bytes = kLengthBytes + length, .hash = ExtendHash(length, json)};
  absl::StatusOr<std::vector<Entry>> entries =
      ParseHeaderJson(std::move(json), keep_metadata ? &header.metadata : nullptr, &header.save_id);
  if (IsOverLimit(entries.status())) return Annotate(entries.status(), Printable(file.path()));
  if (!entries.ok()) {
    return RefuseUnparsed(
        file, absl::StrCat(" has a bad header: ", entries.status().message(), kFetchOrSaveAgain));
  }
  header.entries = *std::move(entries);
  KeepLastDeclarations(header);
  const absl::StatusOr<uint64_t> needed = CheckEntries(header);
  if (!needed.ok()) {
    const std::string duplicates =
        header.redeclared.empty()
            ? ""
            : absl::StrCat(", and it has duplicate keys: ", QuoteSome(header.redeclared));
    return Refusal(Printable(file.path()), " has a bad header: ", needed.status().message(),
                   duplicates, kFetchOrSaveAgain);
  }
  const uint64_t present = file.size() - header.bytes;
  if (present < *needed) {
    return Refusal(Printable(file.path()), " is truncated: it lacks the last ", *needed - present,
                   " of its tensors' ", *needed, " bytes", kFetchAgain);
  }
  header.trailing_bytes = present - *needed;
  return header;
}

absl::StatusOr<uint64_t> HashHeader(const File& file, uint64_t header_bytes) {
  uint64_t hash = 0;
  WL_RETURN_IF_ERROR(file.ReadInto(0, std::as_writable_bytes(std::span(&hash, 1))));
  for (uint64_t at = kLengthBytes; at < header_bytes; at += kBlockBytes) {
    WL_ASSIGN_OR_RETURN(const std::string block,
                        ReadText(file, at, std::min(kBlockBytes, header_bytes - at)));
    hash = ExtendHash(hash, block);
  }
  return hash;
}

}  // namespace weightlift
