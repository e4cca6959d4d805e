#include "transport/tcp/tcp_listener.h"

#include <array>
#include <atomic>
#include <mutex>
#include <utility>
#include <vector>

#include "base/status.h"
#include "transport/peer_address.h"
#include "transport/tcp/tcp_wire.h"

namespace weightlift {
namespace {

// What a listener's connections are checked against.
struct Admission {
  std::string token;
  TlsContext tls;
  const PortTable& ports;
};

// What other threads have for a connection's thread: a slot, and the ends of arrivals.
class Mailbox {
 public:
  // The contents, as taken at once.
  struct Mail {
    PortCore::Slot slot;
    std::vector<uint64_t> credits;
    bool port_closed = false;
  };

  explicit Mailbox(std::shared_ptr<Waker> waker) : waker_(std::move(waker)) {}

  const Waker& waker() const { return *waker_; }

  void Grant(PortCore::Slot slot) {
    const std::scoped_lock lock(mutex_);
    mail_.port_closed = mail_.port_closed || slot == nullptr;
    mail_.slot = std::move(slot);
    waker_->Wake();
  }

  void Credit(uint64_t id, bool delivered) {
    const std::scoped_lock lock(mutex_);
    delivered ? mail_.credits.push_back(id) : void(mail_.port_closed = true);
    waker_->Wake();
  }

  Mail Take() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(mail_, {});
  }

 private:
  const std::shared_ptr<Waker> waker_;
  std::mutex mutex_;
  Mail mail_;
};

// The receiver's side of one connection, for its thread.
class Inbound {
 public:
  Inbound(const Admission& admission, std::atomic<bool>& admitted, std::shared_ptr<Mailbox> mailbox,
          const std::stop_token& stop)
      : admission_(admission),
        admitted_(admitted),
        mailbox_(std::move(mailbox)),
        stream_(mailbox_->waker(), stop) {}

  // Returns why the connection has ended, which only the sender reports.
  absl::Status Serve(Descriptor socket) {
    const absl::Time deadline = SteadyNow() + kPeerTimeout;
    WL_RETURN_IF_ERROR(stream_.Accept(std::move(socket), admission_.tls));
    while (!refusal_.has_value()) {
      OpenMail();
      WL_ASSIGN_OR_RETURN(const bool more, Receive());
      if (port_ == nullptr && SteadyNow() > deadline) return absl::DeadlineExceededError("");
      WL_RETURN_IF_ERROR(frames_.Flush());
      // TLS may have read ahead, so the socket does not show all that there is.
      WL_RETURN_IF_ERROR(more
                             ? stream_.Wait(POLLIN, absl::InfinitePast())
                             : frames_.Wait(/*reading=*/!message_.has_value() || slot_ != nullptr));
    }
    return Refuse();
  }

 private:
  void OpenMail() {
    auto [slot, credits, port_closed] = mailbox_->Take();
    for (const uint64_t id : credits) frames_.Post({.kind = TcpFrame::kCredit, .id = id});
    if (port_closed) refusal_ = Refusal::kNoSuchPort;
    if (slot == nullptr || !message_.has_value()) return;
    slot_ = std::move(slot);
    missing_ = port_->RoomOf(slot_).first(message_->bytes);
  }

  // Takes one step. Returns whether the next need not wait.
  absl::StatusOr<bool> Receive() {
    if (refusal_.has_value()) return true;
    if (!message_.has_value()) {
      WL_ASSIGN_OR_RETURN(const std::optional<TcpFrame> frame, frames_.ReadFrame());
      if (frame.has_value()) refusal_ = port_ == nullptr ? Greet(*frame) : Announce(*frame);
      return frame.has_value();
    }
    if (slot_ == nullptr) return false;
    WL_RETURN_IF_ERROR(frames_.Read(missing_));
    if (!missing_.empty()) return false;
    const std::span<const std::byte> payload = port_->RoomOf(slot_).first(message_->bytes);
    port_->Deliver(std::move(slot_), message_->label, {payload},
                   [weak = std::weak_ptr(mailbox_), id = message_->id](bool delivered) {
                     if (const auto mailbox = weak.lock()) mailbox->Credit(id, delivered);
                   });
    message_.reset();
    return true;
  }

  std::optional<Refusal> Greet(const TcpFrame& hello) {
    if (hello.kind != TcpFrame::kHello) return Refusal::kNonsense;
    if (!IsSameSecret({reinterpret_cast<const char*>(hello.label.data()), kSecretLength},
                      admission_.token)) {
      return Refusal::kWrongToken;
    }
    admitted_ = true;
    port_ = admission_.ports.Find(hello.id);
    return port_ == nullptr ? std::optional(Refusal::kNoSuchPort) : std::nullopt;
  }

  std::optional<Refusal> Announce(const TcpFrame& frame) {
    if (frame.kind == TcpFrame::kPing) return std::nullopt;
    if (frame.kind != TcpFrame::kMessage || frame.bytes == 0) return Refusal::kNonsense;
    if (frame.bytes > port_->options().message_bytes) return Refusal::kOversize;
    message_ = frame;
    port_->AwaitSlot([weak = std::weak_ptr(mailbox_)](PortCore::Slot slot) {
      if (const auto mailbox = weak.lock()) mailbox->Grant(std::move(slot));
    });
    return std::nullopt;
  }

  // Says why, and waits for the sender to close. Closing with bytes unread could lose the reason.
  absl::Status Refuse() {
    slot_ = nullptr;
    port_ = nullptr;
    frames_.Post({.kind = TcpFrame::kRefusal, .id = static_cast<uint64_t>(*refusal_)});
    std::array<std::byte, 1 << 14> bin{};
    for (const absl::Time deadline = SteadyNow() + kPeerTimeout; SteadyNow() < deadline;) {
      mailbox_->Take();  // A slot that comes now is free again.
      WL_RETURN_IF_ERROR(frames_.Flush());
      std::span<std::byte> room = bin;
      WL_RETURN_IF_ERROR(frames_.Read(room));
      WL_RETURN_IF_ERROR(frames_.Wait(/*reading=*/true));
    }
    return ErrorOf(*refusal_);
  }

  const Admission& admission_;
  std::atomic<bool>& admitted_;
  const std::shared_ptr<Mailbox> mailbox_;
  TcpStream stream_;
  FrameStream frames_{stream_};
  std::shared_ptr<PortCore> port_;
  std::optional<Refusal> refusal_;
  // The message that has been announced, its slot once it has one, and what has yet to come of it.
  std::optional<TcpFrame> message_;
  PortCore::Slot slot_;
  std::span<std::byte> missing_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Acceptor>> ListenForLinks(const NetworkAddress& address,
                                                         std::string token, TlsContext tls,
                                                         const PortTable& ports) {
  return Acceptor::Start(
      address, [admission = Admission{std::move(token), std::move(tls), ports}](
                   Descriptor socket, std::atomic<bool>& admitted, const std::stop_token& stop) {
        absl::StatusOr<std::shared_ptr<Waker>> waker = NewWaker();
        if (!waker.ok()) return;
        Inbound(admission, admitted, std::make_shared<Mailbox>(*std::move(waker)), stop)
            .Serve(std::move(socket))
            .IgnoreError();
      });
}

}  // namespace weightlift
