// Messages of any size over a stream of internal::Frame.
#pragma once

#include <google/protobuf/message.h>

#include <string>
#include <string_view>

#include "base/units.h"
#include "weightlift/internal/fleet.pb.h"

namespace weightlift {

// Small, since a coordinator holds two copies of a frame for each worker that it is writing to.
inline constexpr size_t kFrameBytes = 32 * kKiB;

// False once the stream is broken.
template <typename Stream>
bool WriteFramed(Stream& stream, std::string_view bytes) {
  internal::Frame frame;
  for (size_t at = 0; !frame.last(); at += kFrameBytes) {
    frame.set_data(bytes.substr(at, kFrameBytes));
    frame.set_last(at + kFrameBytes >= bytes.size());
    if (!stream.Write(frame)) return false;
  }
  return true;
}

template <typename Stream>
bool WriteFramed(Stream& stream, const google::protobuf::Message& message) {
  return WriteFramed(stream, message.SerializeAsString());
}

// False once the stream has ended, or has brought what is too large or not a message.
template <typename Stream>
bool ReadFramed(Stream& stream, google::protobuf::Message& message) {
  std::string bytes;
  internal::Frame frame;
  while (!frame.last()) {
    if (!stream.Read(&frame) || bytes.size() + frame.data().size() > kGiB) return false;
    bytes += frame.data();
  }
  return message.ParseFromString(bytes);
}

}  // namespace weightlift
