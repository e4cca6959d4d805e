#include "transport/grpc/grpc_link.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub_callback.h>
#include <grpcpp/security/credentials.h>

#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "transport/grpc/grpc_wire.h"
#include "transport/grpc/pinned_tls.h"

namespace weightlift {
namespace {

std::shared_ptr<grpc::Channel> DialPeer(const PeerAddress& peer,
                                        const std::optional<TlsIdentity>& identity) {
  grpc::ChannelArguments arguments;
  for (const auto& [name, value] : kPushArguments) arguments.SetInt(name, value);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);  // Retries would keep the payloads.
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, kPeerTimeoutMs);  // Bounds connecting.
  arguments.SetInt(GRPC_ARG_DNS_ARES_QUERY_TIMEOUT_MS, kPeerTimeoutMs);
  arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  const std::shared_ptr<grpc::ChannelCredentials> credentials =
      identity.has_value() ? PinnedCredentials(*identity, peer.pin)
                           : grpc::InsecureChannelCredentials();
  return grpc::CreateCustomChannel("dns:///" + peer.network, credentials, arguments);
}

// An outgoing message, whose destruction calls `done`. Shared by the stream, until the credit is
// back, and by the slice, until gRPC lets go of it.
struct Chunk {
  ~Chunk() { done(status); }

  PushHeader header;
  std::span<const std::byte> payload;
  PeerLink::Done done;
  absl::Status status;
};

// The sender's side of a link's stream. It keeps itself alive until gRPC has finished with it.
class PushStream final : public grpc::ClientBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer> {
 public:
  static std::shared_ptr<PushStream> Start(uint64_t load, const PeerAddress& peer,
                                           const std::optional<TlsIdentity>& identity) {
    auto stream = std::make_shared<PushStream>();
    stream->self_ = stream;
    stream->where_ = peer.network;
    stream->call_.AddMetadata(kTokenHeader, peer.token);
    stream->call_.AddMetadata(kLoadHeader, absl::StrCat(load));
    grpc::GenericStubCallback(DialPeer(peer, identity))
        .PrepareBidiStreamingCall(&stream->call_, kPushMethod, {}, stream.get());
    stream->AddHold();  // For the writes that Push starts.
    stream->StartRead(&stream->reply_);
    stream->StartCall();
    return stream;
  }

  void Push(const Label& label, std::span<const std::byte> payload, PeerLink::Done done) {
    auto chunk = std::make_shared<Chunk>(PushHeader{.label = label}, payload, std::move(done));
    const std::scoped_lock lock(mutex_);
    chunk->status = error_;
    if (!error_.ok()) return;
    chunk->header.id = next_id_++;
    chunks_.emplace(chunk->header.id, chunk);
    unsent_.push_back(chunk);
    if (permits_ == 0) return Write({PushHeader{.kind = PushHeader::kAsk}.ToSlice()});
    --permits_;
    Dispatch(PushHeader::kEagerPayload);
  }

  void Cancel() { call_.TryCancel(); }

  void OnWriteDone(bool ok) override {
    grpc::ByteBuffer written;  // Released after the lock, since that may call `done`.
    const std::scoped_lock lock(mutex_);
    if (!ok) return;  // The outbox stays blocked, and the read fails too.
    written.Swap(&outbox_.front());
    outbox_.pop_front();
    if (!outbox_.empty() && !ended_) StartWrite(&outbox_.front());
  }

  void OnReadDone(bool ok) override {
    if (ok && Obey()) return StartRead(&reply_);
    {
      const std::scoped_lock lock(mutex_);
      ended_ = true;
      garbled_ = ok;
    }
    if (ok) Cancel();
    RemoveHold();
  }

  void OnDone(const grpc::Status& status) override {
    std::unique_lock lock(mutex_);
    const std::shared_ptr<PushStream> self = std::move(self_);
    error_ = garbled_ || status.ok()
                 ? absl::DataLossError(where_ + ": the peer's reply is malformed")
                 : absl::Status(static_cast<absl::StatusCode>(status.error_code()),
                                absl::StrCat(where_, ": ", Printable(status.error_message())));
    for (const auto& [id, chunk] : chunks_) chunk->status = error_;
    const auto remains = std::tuple(std::exchange(chunks_, {}), std::exchange(unsent_, {}),
                                    std::exchange(outbox_, {}));
    lock.unlock();
  }

 private:
  void Dispatch(PushHeader::Kind kind) {
    Chunk& chunk = *unsent_.front();
    chunk.header.kind = kind;
    const grpc::Slice payload(
        const_cast<std::byte*>(chunk.payload.data()), chunk.payload.size(),
        [](void* share) { delete static_cast<std::shared_ptr<Chunk>*>(share); },
        new std::shared_ptr<Chunk>(std::move(unsent_.front())));
    unsent_.pop_front();
    Write({chunk.header.ToSlice(), payload});
  }

  void Write(std::initializer_list<grpc::Slice> slices) {
    if (ended_) return;
    outbox_.emplace_back(slices.begin(), slices.size());
    if (outbox_.size() == 1) StartWrite(&outbox_.front());
  }

  // Acts on the receiver's grant or credit. False if the reply makes no sense.
  bool Obey() {
    grpc::Slice bytes;
    PushHeader reply;
    if (reply_.Length() != sizeof(reply) || !reply_.DumpToSingleSlice(&bytes).ok()) return false;
    std::memcpy(&reply, bytes.begin(), sizeof(reply));
    decltype(chunks_)::node_type credited;  // Released after the lock.
    const std::scoped_lock lock(mutex_);
    if (reply.kind == PushHeader::kGrant && !unsent_.empty()) {
      Dispatch(PushHeader::kGrantedPayload);
      return true;
    }
    if (reply.kind != PushHeader::kCredit && reply.kind != PushHeader::kCreditAndPermit)
      return false;
    if (reply.id >= next_id_ - unsent_.size()) return false;
    if (reply.kind == PushHeader::kCreditAndPermit) ++permits_;
    credited = chunks_.extract(reply.id);
    return !credited.empty();
  }

  std::string where_;
  grpc::ClientContext call_;
  grpc::ByteBuffer reply_;

  std::mutex mutex_;
  std::shared_ptr<PushStream> self_;
  std::map<uint64_t, std::shared_ptr<Chunk>> chunks_;  // Awaiting their credit, by id.
  std::deque<std::shared_ptr<Chunk>> unsent_;
  std::deque<grpc::ByteBuffer> outbox_;  // The first is being written.
  uint64_t next_id_ = 0;
  uint64_t permits_ = 0;
  bool ended_ = false;
  bool garbled_ = false;
  absl::Status error_;
};

// A PeerLink over one PushStream, which its destruction cancels.
class GrpcLink final : public PeerLink {
 public:
  GrpcLink(std::shared_ptr<PortCore> port, std::shared_ptr<PushStream> stream)
      : port_(std::move(port)), stream_(std::move(stream)) {}
  ~GrpcLink() override { stream_->Cancel(); }

  void Send(const Label& label, std::span<const std::byte> payload, Done done) override {
    stream_->Push(label, payload, port_->Outbound(payload, std::move(done)));
  }

 private:
  const std::shared_ptr<PortCore> port_;
  const std::shared_ptr<PushStream> stream_;
};

}  // namespace

std::unique_ptr<PeerLink> NewGrpcLink(std::shared_ptr<PortCore> port, const PeerAddress& peer,
                                      const std::optional<TlsIdentity>& identity) {
  std::shared_ptr<PushStream> stream = PushStream::Start(port->options().load, peer, identity);
  return std::make_unique<GrpcLink>(std::move(port), std::move(stream));
}

}  // namespace weightlift
