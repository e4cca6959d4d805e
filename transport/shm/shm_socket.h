// The Unix sockets between workers on one machine, and the thread that serves them.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "base/descriptor.h"
#include "base/waker.h"
#include "transport/transport.h"

namespace weightlift {

// A fixed-size control message between local peers.
struct ShmPacket {
  enum Kind : uint64_t {
    // From the sender, first: `id` is the load, `count` the size of its memory, and `label` starts
    // with the token. The memory's descriptor follows by itself.
    kHello,
    // From the sender: a payload lies in that memory, in the first `count` of the pieces.
    kMessage,
    kCredit,
    // From the receiver, which will deliver no more: `id` is a Refusal.
    kRefusal,
  };
  struct Piece {
    uint64_t offset = 0;
    uint64_t bytes = 0;
  };

  Kind kind = kHello;
  uint64_t id = 0;
  uint64_t count = 0;
  Label label{};
  std::array<Piece, kMaxFragments> pieces{};
};

// Non-blocking SOCK_SEQPACKET sockets, with abstract names. Both ends must be one user's.
absl::StatusOr<Descriptor> ListenForLocalPeers(std::string_view name);
// NOT_FOUND if nothing listens there, and PERMISSION_DENIED if another user does.
absl::StatusOr<Descriptor> ConnectToLocalPeer(std::string_view name);

// One end of a connection. Thread-safe.
class ShmSocket {
 public:
  ShmSocket(Descriptor socket, std::shared_ptr<Waker> loop)
      : socket_(std::move(socket)), loop_(std::move(loop)) {}
  virtual ~ShmSocket() = default;

  int fd() const { return socket_.get(); }

  // Sends or queues a packet, without waiting. A failure shows at the reading side.
  void Post(const ShmPacket& packet);

  // Sends the queued packets. Returns whether any are left over, for want of room.
  bool Flush();

  // Called by the loop, which drops the socket if this returns false.
  virtual bool OnReadable() = 0;

 protected:
  enum class Heard : uint8_t { kPacket, kNothing, kNonsense, kEnd };
  Heard Receive(ShmPacket& packet) const;

 private:
  const Descriptor socket_;
  const std::shared_ptr<Waker> loop_;
  std::mutex mutex_;
  std::deque<ShmPacket> outbox_;
};

// A thread that accepts connections from local peers and polls all ShmSockets.
class ShmLoop {
 public:
  using Greeter = std::function<std::shared_ptr<ShmSocket>(Descriptor, std::shared_ptr<Waker>)>;

  // `greet` is given each connection that this user makes to `listener`.
  ShmLoop(Descriptor listener, Greeter greet);
  ~ShmLoop();

  const std::shared_ptr<Waker>& waker() const { return waker_; }

  // Thread-safe.
  void Add(std::shared_ptr<ShmSocket> socket);

 private:
  void Run(const std::stop_token& stop);
  // False if there are no descriptors left.
  bool Accept();

  const Descriptor listener_;
  const Greeter greet_;
  const std::shared_ptr<Waker> waker_ = std::make_shared<Waker>();
  std::mutex mutex_;
  std::vector<std::shared_ptr<ShmSocket>> added_;
  std::jthread thread_;
};

}  // namespace weightlift
