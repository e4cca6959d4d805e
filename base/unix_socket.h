// The framing of attach.proto on a Unix stream socket, for both of its ends.
//
// No call raises SIGPIPE or is cut short by a signal. A socket's SO_SNDTIMEO or SO_RCVTIMEO bounds
// each whole call, however the peer spaces its bytes, and gives DEADLINE_EXCEEDED. A connection
// that has been closed or shut down gives UNAVAILABLE. After an error the stream is out of step.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/descriptor.h"

namespace weightlift {

// The message is `bytes`, and then `more`.
absl::Status SendMessage(int fd, std::string_view bytes, std::string_view more = {});

// INVALID_ARGUMENT if the peer announces more than `max_bytes`.
absl::StatusOr<std::string> ReceiveMessage(int fd, size_t max_bytes);

absl::Status SendDescriptor(int fd, int descriptor);

// The result is closed on exec. INVALID_ARGUMENT if the next byte carries none or several, and
// RESOURCE_EXHAUSTED if this process may open no more files.
absl::StatusOr<Descriptor> ReceiveDescriptor(int fd);

// Sets both of the socket's time-outs. An infinite `limit` clears them.
absl::Status SetSocketTimeout(int fd, absl::Duration limit);

// These two take a path of any length, and give a socket that is closed on exec. Errors name it.

// Creates the socket's file, for its owner only. The caller listens. ALREADY_EXISTS if there is
// anything at `path`.
absl::StatusOr<Descriptor> BindSocket(const std::string& path);

// NOT_FOUND if there is no such file, and UNAVAILABLE if nothing listens on it. `limit` bounds the
// wait for a listener whose queue is full, and stays as the socket's time-out.
absl::StatusOr<Descriptor> ConnectSocket(const std::string& path,
                                         absl::Duration limit = absl::InfiniteDuration());

}  // namespace weightlift
