// Messages of any size over a stream of internal::Frame.
#pragma once

#include <google/protobuf/message.h>

#include <string>

#include "base/units.h"
#include "weightlift/internal/fleet.pb.h"

namespace weightlift {

// Of what a worker sends. Well within the largest message that a server takes.
inline constexpr size_t kFrameBytes = 256 * kKiB;

// False once the stream is broken.
template <typename Stream>
bool WriteFramed(Stream& stream, const google::protobuf::Message& message) {
  const std::string bytes = message.SerializeAsString();
  internal::Frame frame;
  for (size_t at = 0; !frame.last(); at += kFrameBytes) {
    frame.set_data(bytes.substr(at, kFrameBytes));
    frame.set_last(at + kFrameBytes >= bytes.size());
    if (!stream.Write(frame)) return false;
  }
  return true;
}

// Moves the frame's data to the end of `bytes`. False if that would be too large for a message.
inline bool AddFrame(internal::Frame& frame, std::string& bytes) {
  if (bytes.size() + frame.data().size() > kGiB) return false;
  bytes.empty() ? bytes.swap(*frame.mutable_data()) : void(bytes += frame.data());
  return true;
}

// False once the stream has ended, or has brought what is too large or not a message.
template <typename Stream>
bool ReadFramed(Stream& stream, google::protobuf::Message& message) {
  std::string bytes;
  internal::Frame frame;
  while (!frame.last()) {
    if (!stream.Read(&frame) || !AddFrame(frame, bytes)) return false;
  }
  return message.ParseFromString(bytes);
}

}  // namespace weightlift
