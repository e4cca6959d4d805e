// What the two ends of a TCP connection say to each other.
//
// The sender writes its messages without asking. The receiver reads a payload only once it has a
// slot, and straight into that, so TCP's own window holds back the rest. Both ends ping while they
// have nothing else to say, which tells a peer that is busy from one that is paused or cut off.
#pragma once

#include <bit>
#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/clock.h"
#include "transport/tcp/tcp_stream.h"
#include "transport/transport.h"

namespace weightlift {

// The header of everything on a connection, in either direction.
struct TcpFrame {
  // They start at a number that another protocol, or another version of this one, does not.
  enum Kind : uint64_t {
    // From the sender, first: `id` is the load, and `label` starts with the token.
    kHello = 0x7466696c'00000100,
    // From the sender: a payload of `bytes` follows.
    kMessage,
    kPing,
    // From the receiver.
    kCredit,
    // From the receiver, which will deliver no more: `id` is a Refusal.
    kRefusal,
  };

  Kind kind = kPing;
  uint64_t id = 0;
  uint64_t bytes = 0;
  Label label{};
};
static_assert(std::endian::native == std::endian::little &&
              std::has_unique_object_representations_v<TcpFrame>);

// The frames of one connection, over a stream that outlives this. For one thread.
class FrameStream {
 public:
  explicit FrameStream(TcpStream& stream) : stream_(stream) {}

  // Queues a frame. The payload stays as it is until it has been written.
  void Post(const TcpFrame& frame, Fragments payload = {});
  // Writes what it can of the first frame in the queue, or a ping if one is due.
  absl::Status Flush();
  // How many frames of kMessage have been written in full.
  uint64_t messages_written() const { return messages_written_; }

  // Reads what has come, and takes that off the front of `missing`.
  absl::Status Read(std::span<std::byte>& missing);
  // The next frame's header, once it is whole.
  absl::StatusOr<std::optional<TcpFrame>> ReadFrame();

  // Waits until there may be more to do. If `reading`, a peer that has long been silent is an
  // error.
  absl::Status Wait(bool reading);

 private:
  // A frame in the queue, and the parts of it that have yet to be written, the last first.
  struct Unwritten {
    TcpFrame frame;
    std::vector<std::span<const std::byte>> parts;
  };

  TcpStream& stream_;
  std::deque<Unwritten> queue_;
  uint64_t messages_written_ = 0;
  TcpFrame incoming_;
  size_t incoming_bytes_ = 0;
  absl::Time said_ = SteadyNow();
  absl::Time heard_ = said_;
};

}  // namespace weightlift
