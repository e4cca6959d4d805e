// Messages of any size over a stream of internal::Frame.
#pragma once

#include <google/protobuf/message.h>

#include <string>

#include "loader/base/units.h"
#include "weightlift/internal/fleet.pb.h"

namespace weightlift {

// False once the stream is broken.
template <typename Stream>
bool WriteFramed(Stream& stream, const google::protobuf::Message& message) {
  const std::string bytes = message.SerializeAsString();
  internal::Frame frame;
  for (size_t at = 0; !frame.last(); at += kMiB) {
    frame.set_data(std::string_view(bytes).substr(at, kMiB));
    frame.set_last(at + kMiB >= bytes.size());
    if (!stream.Write(frame)) return false;
  }
  return true;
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
