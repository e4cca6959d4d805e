#include "transport/shm/shared_memory_transport.h"

#include <sys/socket.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/units.h"
#include "base/unix_socket.h"
#include "loader/device/host_memory.h"
#include "loader/device/shared_host_region.h"

namespace weightlift {
namespace {

using Packet = ShmPacket;
static_assert(sizeof(Label) >= kSecretLength);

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
      if (!Map().ok()) Refuse(Refusal::kCannotMap);
      return !ended_;
    }
    Packet packet;
    const Heard heard = Receive(packet);
    if (heard == Heard::kEnd) ended_ = true;
    if (heard == Heard::kNonsense) Refuse(Refusal::kNonsense);
    if (heard == Heard::kPacket) port_ == nullptr ? Greet(packet) : Take(packet);
    return !ended_;
  }

 private:
  void Greet(const Packet& hello) {
    if (hello.kind != Packet::kHello || hello.count == 0) return Refuse(Refusal::kNonsense);
    if (!IsSameSecret({reinterpret_cast<const char*>(hello.label.data()), kSecretLength}, token_)) {
      return Refuse(Refusal::kWrongToken);
    }
    bytes_ = hello.count;
    port_ = ports_.Find(hello.id);
    if (port_ == nullptr) Refuse(Refusal::kNoSuchPort);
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
    if (message.kind != Packet::kMessage || message.count == 0 || message.count > kMaxFragments) {
      return Refuse(Refusal::kNonsense);
    }
    std::vector<std::span<const std::byte>> payload;
    for (const auto [offset, bytes] : std::span(message.pieces).first(message.count)) {
      if (bytes == 0 || offset > bytes_ || bytes > bytes_ - offset)
        return Refuse(Refusal::kNonsense);
      payload.emplace_back(memory_->span().subspan(offset, bytes));
    }
    if (BytesOf(payload) > port_->options().message_bytes) return Refuse(Refusal::kOversize);
    port_->AwaitSlot([weak = weak_from_this(), message, payload](PortCore::Slot slot) {
      const std::shared_ptr<Reader> self = weak.lock();
      if (self == nullptr || self->ended_) return;
      self->port_->Deliver(
          std::move(slot), message.label, payload,
          [self, id = message.id](bool delivered) {
            if (!delivered) return self->Refuse(Refusal::kNoSuchPort);
            self->Post({.kind = Packet::kCredit, .id = id});
          },
          /*shared=*/true);
    });
  }

  void Refuse(Refusal why) {
    if (ended_.exchange(true)) return;
    Post({.kind = Packet::kRefusal, .id = static_cast<uint64_t>(why)});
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
      error_.Update(ErrorOf(packet.kind == Packet::kRefusal ? static_cast<Refusal>(packet.id)
                                                            : Refusal::kNonsense));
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

  void Send(const Label& label, Fragments payload, Done done) override {
    done = port_->Outbound(payload, std::move(done));
    Packet message{.kind = Packet::kMessage, .label = label};
    for (const std::span<const std::byte> fragment : payload) {
      message.pieces[message.count++] = {
          static_cast<uint64_t>(fragment.data() - port_->outbound().bytes.data()), fragment.size()};
    }
    writer_->Send(message, std::move(done));
  }

  bool shares_memory() const override { return true; }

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
  // Only a start, which shows what the system refuses. A quick load uses few of its slots.
  WL_RETURN_IF_ERROR(owner->region->MakeResident(0, kPageBytes, fallbacks));
  // Not kRead, which would seal it against this process's own writing on older kernels.
  WL_ASSIGN_OR_RETURN(owner->buffers, owner->region->Export(Access::kWrite));
  return PortMemory{
      .bytes = {reinterpret_cast<std::byte*>(owner->region->address()), bytes},
      .owner = owner,
      .fd = owner->buffers.front().fd.get(),
      .make_resident = [region = owner->region.get()](uint64_t offset, uint64_t count) {
        Fallbacks noted_already;
        region->MakeResident(offset, count, noted_already)
            .IgnoreError();  // A write will try again.
      }};
}

SharedMemoryTransport::SharedMemoryTransport(PeerAddress& own, const PortTable& ports) : own_(own) {
  const std::string name = NewSecret();
  absl::StatusOr<Descriptor> listener = ListenForLocalPeers(name);
  why_deaf_ = listener.status();
  if (!listener.ok()) return;
  loop_.emplace(*std::move(listener),
                [token = own.token, &ports](Descriptor socket, std::shared_ptr<Waker> loop) {
                  return std::make_shared<Reader>(std::move(socket), std::move(loop), token, ports);
                });
  own.socket = name;
}

bool SharedMemoryTransport::IsLocal(const PeerAddress& peer) const {
  return !peer.socket.empty() && peer.scope == own_.scope && peer.user == own_.user &&
         peer.token != own_.token;
}

absl::StatusOr<PortMemory> SharedMemoryTransport::MemoryFor(const PortOptions& options,
                                                            Fallbacks& fallbacks) const {
  if (options.outbound_bytes > 0 && std::ranges::any_of(options.peers, [&](const auto& address) {
        const std::optional<PeerAddress> peer = PeerAddress::Parse(address);
        return peer.has_value() && IsLocal(*peer);
      })) {
    absl::StatusOr<PortMemory> shared =
        loop_.has_value() ? NewSharedPortMemory(options.outbound_bytes, fallbacks) : why_deaf_;
    if (shared.ok()) return shared;
    fallbacks.Add(absl::StrCat("shared memory refused (", shared.status().message(),
                               "); using the network within the machine"));
  }
  return PortMemory::Private(options.outbound_bytes, fallbacks);
}

std::unique_ptr<PeerLink> SharedMemoryTransport::Connect(const std::shared_ptr<PortCore>& port,
                                                         const PeerAddress& peer) {
  if (!loop_.has_value() || !IsLocal(peer) || port->outbound().fd < 0) return nullptr;
  absl::StatusOr<Descriptor> socket = ConnectToLocalPeer(peer.socket);
  // The peer's TCP port is free too then, and any user of the machine could be listening there.
  if (absl::IsNotFound(socket.status()) || absl::IsPermissionDenied(socket.status())) {
    return NewFailedLink(absl::UnavailableError(peer.network + ": the peer has gone"));
  }
  if (!socket.ok()) return nullptr;
  auto writer = std::make_shared<Writer>(*std::move(socket), loop_->waker());
  Packet hello{.kind = Packet::kHello,
               .id = port->options().load,
               .count = RoundUp(port->outbound().bytes.size(), kPageBytes)};
  std::memcpy(hello.label.data(), peer.token.data(), kSecretLength);
  writer->Post(hello);
  // A peer that has disconnected already has also said why.
  const absl::Status sent = SendDescriptor(writer->fd(), port->outbound().fd);
  if (!sent.ok() && !absl::IsUnavailable(sent)) return nullptr;
  loop_->Add(writer);
  return std::make_unique<ShmLink>(port, std::move(writer));
}

}  // namespace weightlift
