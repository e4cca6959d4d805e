#include "transport/shm/shared_memory_transport.h"

#include <sys/socket.h>

#include <atomic>
#include <cstring>
#include <map>
#include <optional>
#include <utility>

#include "base/status.h"
#include "base/units.h"
#include "base/unix_socket.h"
#include "loader/device/host_memory.h"
#include "loader/device/shared_host_region.h"

namespace weightlift {
namespace {

using Packet = ShmPacket;
static_assert(sizeof(Label) == kSecretLength);

absl::Status ErrorOf(Packet::Kind refusal) {
  switch (refusal) {
    case Packet::kWrongToken:
      return absl::UnauthenticatedError("the peer refused the token");
    case Packet::kNoSuchPort:
      return NoSuchPortError();
    case Packet::kOversize:
      return OversizeError();
    case Packet::kCannotMap:
      return absl::UnavailableError("the peer cannot map this worker's shared memory");
    default:
      return absl::DataLossError("the peer received a malformed message");
  }
}

// The receiving end of a link, which maps the sender's memory. Each Arrival keeps this, so the
// socket closes only once nothing reads the sender's memory.
// NOLINTNEXTLINE(misc-multiple-inheritance): the second base is a mix-in.
class Reader final : public ShmSocket, public std::enable_shared_from_this<Reader> {
 public:
  Reader(Descriptor socket, std::shared_ptr<Waker> loop, std::string token, const PortTable& ports)
      : ShmSocket(std::move(socket), std::move(loop)), token_(std::move(token)), ports_(ports) {}

  bool OnReadable() override {
    if (ended_) return false;
    if (port_ != nullptr && !memory_.has_value()) {
      if (!Map().ok()) Refuse(Packet::kCannotMap);
      return !ended_;
    }
    Packet packet;
    const Heard heard = Receive(packet);
    if (heard == Heard::kEnd) ended_ = true;
    if (heard == Heard::kNonsense) Refuse(Packet::kNonsense);
    if (heard == Heard::kPacket) port_ == nullptr ? Greet(packet) : Take(packet);
    return !ended_;
  }

 private:
  void Greet(const Packet& hello) {
    if (hello.kind != Packet::kHello || hello.bytes == 0) return Refuse(Packet::kNonsense);
    if (!IsSameSecret({reinterpret_cast<const char*>(hello.label.data()), kSecretLength}, token_)) {
      return Refuse(Packet::kWrongToken);
    }
    bytes_ = hello.bytes;
    port_ = ports_.Find(hello.id);
    if (port_ == nullptr) Refuse(Packet::kNoSuchPort);
  }

  absl::Status Map() {
    WL_ASSIGN_OR_RETURN(HostMemory addresses, HostMemory::Reserve(bytes_));
    // This checks the size, and that it is sealed against shrinking.
    WL_RETURN_IF_ERROR(MapSharedBuffers(addresses.span(), {&bytes_, 1}, Access::kRead,
                                        [&] { return ReceiveDescriptor(fd()); }));
    memory_ = std::move(addresses);
    return absl::OkStatus();
  }

  void Take(const Packet& message) {
    if (message.kind != Packet::kMessage || message.bytes == 0 || message.offset > bytes_ ||
        message.bytes > bytes_ - message.offset) {
      return Refuse(Packet::kNonsense);
    }
    if (message.bytes > port_->options().message_bytes) return Refuse(Packet::kOversize);
    port_->AwaitSlot([weak = weak_from_this(), message](PortCore::Slot slot) {
      const std::shared_ptr<Reader> self = weak.lock();
      if (self == nullptr || self->ended_) return;
      self->port_->Deliver(std::move(slot), message.label,
                           {self->memory_->span().subspan(message.offset, message.bytes)},
                           [self, id = message.id](bool delivered) {
                             if (!delivered) return self->Refuse(Packet::kNoSuchPort);
                             self->Post({.kind = Packet::kCredit, .id = id});
                           });
    });
  }

  void Refuse(Packet::Kind why) {
    if (ended_.exchange(true)) return;
    Post({.kind = why});
    shutdown(fd(), SHUT_RD);  // So that the loop drops this socket.
  }

  const std::string token_;
  const PortTable& ports_;
  std::shared_ptr<PortCore> port_;
  uint64_t bytes_ = 0;
  std::optional<HostMemory> memory_;
  std::atomic<bool> ended_ = false;
};

// The sending end of a link. A message without its credit fails only when the reader has closed the
// socket.
class Writer final : public ShmSocket {
 public:
  using ShmSocket::ShmSocket;

  void Send(Packet message, PeerLink::Done done) {
    std::unique_lock lock(mutex_);
    if (const absl::Status error = error_; !error.ok()) {
      lock.unlock();
      return done(error);
    }
    message.id = next_id_++;
    dones_.emplace(message.id, std::move(done));
    lock.unlock();
    Post(message);
  }

  void Close() {
    const std::scoped_lock lock(mutex_);
    error_.Update(LinkClosedError());
    shutdown(fd(), SHUT_WR);
  }

  bool OnReadable() override {
    Packet packet;
    const Heard heard = Receive(packet);
    std::map<uint64_t, PeerLink::Done> ended;
    absl::Status status;
    std::unique_lock lock(mutex_);
    if (heard == Heard::kEnd) {
      error_.Update(absl::UnavailableError("the peer on this machine has gone"));
      status = error_;
      ended.swap(dones_);
    } else if (heard == Heard::kPacket && packet.kind == Packet::kCredit) {
      ended.insert(dones_.extract(packet.id));
    } else if (heard != Heard::kNothing) {
      error_.Update(ErrorOf(packet.kind));
      shutdown(fd(), SHUT_WR);
    }
    lock.unlock();
    for (const auto& [id, done] : ended) done(status);
    return heard != Heard::kEnd;
  }

 private:
  std::mutex mutex_;
  std::map<uint64_t, PeerLink::Done> dones_;
  uint64_t next_id_ = 0;
  absl::Status error_;
};

// A PeerLink to a local peer, which sends each payload's offset in place of its bytes.
class ShmLink final : public PeerLink {
 public:
  ShmLink(std::shared_ptr<PortCore> port, std::shared_ptr<Writer> writer)
      : port_(std::move(port)), writer_(std::move(writer)) {}
  ~ShmLink() override { writer_->Close(); }

  void Send(const Label& label, std::span<const std::byte> payload, Done done) override {
    writer_->Send({.kind = Packet::kMessage,
                   .offset = static_cast<uint64_t>(payload.data() - port_->memory().bytes.data()),
                   .bytes = payload.size(),
                   .label = label},
                  port_->Outbound(payload, std::move(done)));
  }

 private:
  const std::shared_ptr<PortCore> port_;
  const std::shared_ptr<Writer> writer_;
};

}  // namespace

absl::StatusOr<PortMemory> NewSharedPortMemory(uint64_t bytes, Fallbacks& fallbacks) {
  struct Owner {
    std::unique_ptr<Region> region;
    std::vector<SharedBuffer> buffers;
  };
  auto owner = std::make_shared<Owner>();
  const uint64_t size = RoundUp(bytes, kPageBytes);
  WL_ASSIGN_OR_RETURN(owner->region, NewSharedHostRegion("staging", {&size, 1}, size));
  WL_RETURN_IF_ERROR(owner->region->MakeResident(0, size, fallbacks));
  // Not kRead, which would seal it against this process's own writing on older kernels.
  WL_ASSIGN_OR_RETURN(owner->buffers, owner->region->Export(Access::kWrite));
  return PortMemory{.bytes = {reinterpret_cast<std::byte*>(owner->region->address()), bytes},
                    .owner = owner,
                    .fd = owner->buffers.front().fd.get()};
}

SharedMemoryTransport::SharedMemoryTransport(Descriptor listener, const std::string& token,
                                             const PortTable& ports)
    : loop_(std::move(listener), [token, &ports](Descriptor socket, std::shared_ptr<Waker> loop) {
        return std::make_shared<Reader>(std::move(socket), std::move(loop), token, ports);
      }) {}

absl::StatusOr<std::unique_ptr<PeerLink>> SharedMemoryTransport::Connect(
    std::shared_ptr<PortCore> port, const PeerAddress& peer) {
  WL_ASSIGN_OR_RETURN(Descriptor socket, ConnectToLocalPeer(peer.socket));
  auto writer = std::make_shared<Writer>(std::move(socket), loop_.waker());
  Packet hello{.kind = Packet::kHello,
               .id = port->options().load,
               .bytes = RoundUp(port->memory().bytes.size(), kPageBytes)};
  std::memcpy(hello.label.data(), peer.token.data(), kSecretLength);
  writer->Post(hello);
  // A peer that has disconnected already has also said why.
  absl::Status sent = SendDescriptor(writer->fd(), port->memory().fd);
  if (!sent.ok() && !absl::IsUnavailable(sent)) return sent;
  loop_.Add(writer);
  return std::make_unique<ShmLink>(std::move(port), std::move(writer));
}

}  // namespace weightlift
