// Whether a local file is being written to in a way that its times would not show.
//
// A write sets the times as it starts, however long it then takes. A store through a mapping sets
// them only if its page was clean, and on tmpfs perhaps never.
#pragma once

#include <sys/stat.h>

#include <cstdint>

#include "loader/storage/local/medium.h"

namespace weightlift {

enum class Writers : uint8_t {
  kNone,
  // Some process has the file open or mapped for writing.
  kSome,
  // The file is another user's, or its file system does not tell.
  kUnknown,
};

// `fd` is open for reading only. One thread at a time may ask about it, since giving up a lease
// also resets the descriptor's signal to a fatal one.
Writers WritersOf(int fd, Medium medium);

// Whether a process that this one may inspect can write to the file through a mapping. It looks at
// all of them, which takes milliseconds.
bool IsMappedForWriting(int fd, const struct stat& file);

// Waits for a write that is under way, and sees to it that any later one changes the file's times.
// If the file has only just changed, it also gives the writer a moment to go on.
void AwaitWriters(int fd, const struct stat& file, Medium medium, Writers writers);

}  // namespace weightlift
