#include "transport/grpc/grpc_listener.h"

#include <grpcpp/generic/callback_generic_service.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <malloc.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <deque>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "transport/grpc/grpc_wire.h"

namespace weightlift {
namespace {

// Far beyond any sender's window.
constexpr int kMaxAsks = 1 << 16;

absl::Status Nonsense() { return absl::DataLossError("the peer received a malformed message"); }

// An inbound gRPC message, split into its header and payload without copying the payload.
struct Received {
  // False if there is no whole header.
  bool Read(grpc::ByteBuffer& buffer) {
    if (buffer.Length() < sizeof(header) || !buffer.Dump(&slices).ok()) return false;
    bytes = buffer.Length() - sizeof(header);
    buffer.Clear();
    std::span<std::byte> missing = std::as_writable_bytes(std::span(&header, 1));
    for (const grpc::Slice& slice : slices) {
      const auto fragment = std::as_bytes(std::span(slice.begin(), slice.size()));
      const size_t taken = std::min(missing.size(), fragment.size());
      std::ranges::copy(fragment.first(taken), missing.begin());
      missing = missing.subspan(taken);
      if (taken < fragment.size()) payload.push_back(fragment.subspan(taken));
    }
    return true;
  }

  PushHeader header;
  std::vector<grpc::Slice> slices;
  PortCore::Fragments payload;
  uint64_t bytes = 0;
};

// The receiver's side of a link's stream. It keeps itself alive until gRPC has finished with it.
// NOLINTNEXTLINE(misc-multiple-inheritance): the second base is a mix-in.
class InboundStream final : public grpc::ServerGenericBidiReactor,
                            public std::enable_shared_from_this<InboundStream> {
 public:
  void Start(absl::StatusOr<std::shared_ptr<PortCore>> port) {
    self_ = shared_from_this();
    if (!port.ok()) return End(port.status());
    port_ = *std::move(port);
    StartRead(&incoming_);
  }

  void OnReadDone(bool ok) override {
    const absl::Status status = ok ? Handle() : LinkClosedError();
    if (!status.ok()) return End(status);
    const std::scoped_lock lock(mutex_);
    if (outcome_.ok()) StartRead(&incoming_);
  }

  void OnWriteDone(bool ok) override {
    if (!ok) End(LinkClosedError());
    const std::scoped_lock lock(mutex_);
    ok ? outbox_.pop_front() : outbox_.clear();
    if (!outbox_.empty()) return StartWrite(&outbox_.front());
    if (!outcome_.ok()) Conclude();
  }

  void OnCancel() override { End(LinkClosedError()); }

  void OnDone() override {
    std::shared_ptr<InboundStream> self;
    const std::scoped_lock lock(mutex_);  // Whoever called Finish may still hold it.
    self.swap(self_);
  }

 private:
  absl::Status Handle() {
    auto message = std::make_shared<Received>();
    if (!message->Read(incoming_)) return Nonsense();
    if (message->bytes > port_->options().message_bytes) return OversizeError();
    const PushHeader::Kind kind = message->header.kind;
    if ((kind == PushHeader::kAsk) != (message->bytes == 0)) return Nonsense();
    std::unique_lock lock(mutex_);
    if (!outcome_.ok()) return outcome_;
    if (kind == PushHeader::kAsk && ++asks_ <= kMaxAsks) {
      lock.unlock();
      port_->AwaitSlot(std::bind_front(&InboundStream::Grant, shared_from_this()));
    } else if (kind == PushHeader::kGrantedPayload && !granted_.empty()) {
      PortCore::Slot slot = std::move(granted_.back());
      granted_.pop_back();
      lock.unlock();
      Deliver(message, std::move(slot));
    } else if (kind == PushHeader::kEagerPayload && !permits_.empty()) {
      const std::shared_ptr<void> permit = std::move(permits_.back());
      permits_.pop_back();
      lock.unlock();
      port_->AwaitSlot(std::bind_front(&InboundStream::Deliver, shared_from_this(), message));
    } else {
      return Nonsense();
    }
    return absl::OkStatus();
  }

  void Grant(const PortCore::Slot& slot) {
    if (slot == nullptr) return End(NoSuchPortError());
    const std::scoped_lock lock(mutex_);
    if (!outcome_.ok()) return;
    --asks_;
    granted_.push_back(slot);
    Reply({.kind = PushHeader::kGrant});
  }

  void Deliver(const std::shared_ptr<Received>& message, PortCore::Slot slot) {
    port_->Deliver(std::move(slot), message->header.label, std::move(message->payload),
                   [self = shared_from_this(), message](bool delivered) {
                     message->slices.clear();
                     delivered ? self->Credit(message->header.id) : self->End(NoSuchPortError());
                   });
  }

  void Credit(uint64_t id) {
    const std::shared_ptr<void> permit = port_->TryGrantPermit();
    const std::scoped_lock lock(mutex_);
    if (!outcome_.ok()) return;
    if (permit != nullptr) permits_.push_back(permit);
    Reply(
        {.kind = permit != nullptr ? PushHeader::kCreditAndPermit : PushHeader::kCredit, .id = id});
  }

  void Reply(const PushHeader& header) {
    const grpc::Slice slice = header.ToSlice();
    outbox_.emplace_back(&slice, 1);
    if (outbox_.size() == 1) StartWrite(&outbox_.front());
  }

  // Ends the stream. The replies that are due still go out.
  void End(const absl::Status& why) {
    std::vector<PortCore::Slot> granted;  // Released after the lock.
    const std::scoped_lock lock(mutex_);
    if (!outcome_.ok()) return;
    outcome_ = why;
    granted.swap(granted_);
    permits_.clear();
    if (outbox_.empty()) Conclude();
  }

  void Conclude() {
    Finish({static_cast<grpc::StatusCode>(outcome_.code()), std::string(outcome_.message())});
  }

  std::shared_ptr<PortCore> port_;
  grpc::ByteBuffer incoming_;

  std::mutex mutex_;
  std::shared_ptr<InboundStream> self_;
  int asks_ = 0;
  std::vector<PortCore::Slot> granted_;
  std::vector<std::shared_ptr<void>> permits_;
  std::deque<grpc::ByteBuffer> outbox_;  // The first is being written.
  absl::Status outcome_;                 // OK while the stream lasts.
};

std::string_view HeaderOf(const grpc::GenericCallbackServerContext& call, const char* name) {
  const auto found = call.client_metadata().find(name);
  if (found == call.client_metadata().end()) return "";
  return {found->second.data(), found->second.size()};
}

// The GrpcListener: it checks each call's token and load, and gives it an InboundStream.
class PushService final : public GrpcListener, public grpc::CallbackGenericService {
 public:
  PushService(std::string token, const PortTable& ports)
      : token_(std::move(token)), ports_(ports) {}

  ~PushService() override {
    if (server_ != nullptr) server_->Shutdown(std::chrono::system_clock::now());
  }

  bool Listen(const NetworkAddress& address, const std::optional<TlsIdentity>& identity) {
    std::shared_ptr<grpc::ServerCredentials> credentials = grpc::InsecureServerCredentials();
    if (identity.has_value()) {
      grpc::SslServerCredentialsOptions tls;
      tls.pem_key_cert_pairs = {
          {.private_key = identity->key, .cert_chain = identity->certificate}};
      credentials = grpc::SslServerCredentials(tls);
    }
    grpc::ServerBuilder builder;
    builder.AddListeningPort(address.ToString(), credentials, &port_);
    for (const auto& [name, value] : kPushArguments) builder.AddChannelArgument(name, value);
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, 1);
    builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, kPeerTimeoutMs);
    builder.SetMaxReceiveMessageSize(-1);
    builder.RegisterCallbackGenericService(this);
    server_ = builder.BuildAndStart();
    return server_ != nullptr;
  }

  uint16_t port() const override { return port_; }

  grpc::ServerGenericBidiReactor* CreateReactor(grpc::GenericCallbackServerContext* call) override {
    const auto stream = std::make_shared<InboundStream>();
    stream->Start(Admit(*call));
    return stream.get();
  }

 private:
  absl::StatusOr<std::shared_ptr<PortCore>> Admit(
      const grpc::GenericCallbackServerContext& call) const {
    if (!IsSameSecret(HeaderOf(call, kTokenHeader), token_)) {
      return absl::UnauthenticatedError("the peer refused the token");
    }
    uint64_t load = 0;
    if (call.method() != kPushMethod || !absl::SimpleAtoi(HeaderOf(call, kLoadHeader), &load)) {
      return Nonsense();
    }
    std::shared_ptr<PortCore> port = ports_.Find(load);
    if (port == nullptr) return NoSuchPortError();
    return port;
  }

  const std::string token_;
  const PortTable& ports_;
  int port_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<GrpcListener>> GrpcListener::Start(
    const NetworkAddress& address, std::string token, const std::optional<TlsIdentity>& identity,
    const PortTable& ports) {
  auto service = std::make_unique<PushService>(std::move(token), ports);
  if (service->Listen(address, identity)) return service;
  return absl::FailedPreconditionError(
      absl::StrCat("cannot listen for peers on ", address.ToString(),
                   ": the port is in use or privileged, or the address is not this machine's"));
}

std::shared_ptr<void> KeepFreedHeap() {
  static std::mutex mutex;
  static int keepers = 0;
  // NOLINTBEGIN(concurrency-mt-unsafe): glibc locks the heap, once malloc has been used.
  const std::scoped_lock lock(mutex);
  if (keepers++ == 0) mallopt(M_TRIM_THRESHOLD, 1 << 30);
  return {nullptr, [](void*) {
            const std::scoped_lock leaving(mutex);
            if (--keepers > 0) return;
            mallopt(M_TRIM_THRESHOLD, 128 << 10);  // The default.
            malloc_trim(0);
          }};
  // NOLINTEND(concurrency-mt-unsafe)
}

}  // namespace weightlift
