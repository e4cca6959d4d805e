#include "transport/tcp/tcp_link.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "base/status.h"
#include "transport/tcp/tcp_wire.h"

namespace weightlift {
namespace {

// The sender's side of one connection. Run is for the connection's thread, which alone reads
// payloads, and the rest for the link's.
class Outbound {
 public:
  explicit Outbound(std::shared_ptr<Waker> waker) : waker_(std::move(waker)) {}

  void Send(const Label& label, Fragments payload, PeerLink::Done done) {
    std::unique_lock lock(mutex_);
    if (const absl::Status error = error_; !error.ok()) {
      lock.unlock();
      return done(error);
    }
    added_.push_back({label, {payload.begin(), payload.end()}, std::move(done)});
    ++given_;
    waker_->Wake();
  }

  // How many messages have yet to be written in full.
  uint64_t backlog() const { return given_ - written_; }

  void Run(const PeerAddress& peer, uint64_t load, const TlsContext& tls,
           const std::stop_token& stop) {
    const absl::Status error = Annotate(Serve(peer, load, tls, stop), peer.network);
    std::unique_lock lock(mutex_);
    error_ = error;
    const std::vector<Message> added = std::exchange(added_, {});
    lock.unlock();
    for (const auto& [id, done] : std::exchange(dones_, {})) done(error);
    for (const Message& message : added) message.done(error);
  }

 private:
  struct Message {
    Label label;
    std::vector<std::span<const std::byte>> payload;
    PeerLink::Done done;
  };

  // Returns why the connection has ended.
  absl::Status Serve(const PeerAddress& peer, uint64_t load, const TlsContext& tls,
                     const std::stop_token& stop) {
    TcpStream stream(*waker_, stop);
    WL_RETURN_IF_ERROR(stream.Dial(*NetworkAddress::Parse(peer.network), tls, peer.pin));
    FrameStream frames(stream);
    TcpFrame hello{.kind = TcpFrame::kHello, .id = load};
    std::memcpy(hello.label.data(), peer.token.data(), kSecretLength);
    frames.Post(hello);
    while (true) {
      PostAdded(frames);
      const absl::Status flushed = frames.Flush();
      written_ = frames.messages_written();
      WL_RETURN_IF_ERROR(ReadReplies(frames));  // First, since a refusal says more.
      WL_RETURN_IF_ERROR(flushed);
      WL_RETURN_IF_ERROR(frames.Wait(/*reading=*/true));
    }
  }

  void PostAdded(FrameStream& frames) {
    const std::scoped_lock lock(mutex_);
    for (auto& [label, payload, done] : std::exchange(added_, {})) {
      frames.Post({TcpFrame::kMessage, next_id_, BytesOf(payload), label}, payload);
      dones_.emplace(next_id_++, std::move(done));
    }
  }

  absl::Status ReadReplies(FrameStream& frames) {
    while (true) {
      WL_ASSIGN_OR_RETURN(const std::optional<TcpFrame> reply, frames.ReadFrame());
      if (!reply.has_value()) return absl::OkStatus();
      if (reply->kind == TcpFrame::kPing) continue;
      if (reply->kind == TcpFrame::kRefusal) return ErrorOf(static_cast<Refusal>(reply->id));
      if (reply->kind != TcpFrame::kCredit || reply->id >= written_ ||
          !dones_.contains(reply->id)) {
        return absl::DataLossError("the peer's reply is malformed");
      }
      dones_.extract(reply->id).mapped()(absl::OkStatus());
    }
  }

  const std::shared_ptr<Waker> waker_;
  std::map<uint64_t, PeerLink::Done> dones_;  // Awaiting their credit, by id.
  uint64_t next_id_ = 0;
  uint64_t given_ = 0;
  std::atomic<uint64_t> written_ = 0;

  std::mutex mutex_;
  std::vector<Message> added_;
  absl::Status error_;
};

// A PeerLink that gives each message to the connection with the least to write.
class TcpLink final : public PeerLink {
 public:
  TcpLink(std::shared_ptr<PortCore> port, PeerAddress peer, TlsContext tls, ThreadGroup& threads)
      : port_(std::move(port)), peer_(std::move(peer)), tls_(std::move(tls)), threads_(threads) {}

  ~TcpLink() override {
    for (std::stop_source& stop : stops_) stop.request_stop();
  }

  void Send(const Label& label, Fragments payload, Done done) override {
    done = port_->Outbound(payload, std::move(done));
    const auto is_busy = [](const auto& connection) { return connection->backlog() > 1; };
    if (connections_.size() < port_->options().connections &&
        std::ranges::all_of(connections_, is_busy)) {
      const absl::Status status = Open();
      if (connections_.empty()) return done(Annotate(status, peer_.network));
    }
    std::ranges::min(connections_, {}, &Outbound::backlog)->Send(label, payload, std::move(done));
  }

 private:
  absl::Status Open() {
    WL_ASSIGN_OR_RETURN(std::shared_ptr<Waker> waker, NewWaker());
    auto connection = std::make_shared<Outbound>(std::move(waker));
    WL_ASSIGN_OR_RETURN(std::stop_source stop,
                        threads_.Start(std::bind_front(&Outbound::Run, connection, peer_,
                                                       port_->options().load, tls_)));
    stops_.push_back(std::move(stop));
    connections_.push_back(std::move(connection));
    return absl::OkStatus();
  }

  const std::shared_ptr<PortCore> port_;
  const PeerAddress peer_;
  const TlsContext tls_;
  ThreadGroup& threads_;
  std::vector<std::shared_ptr<Outbound>> connections_;
  std::vector<std::stop_source> stops_;
};

}  // namespace

std::unique_ptr<PeerLink> NewTcpLink(std::shared_ptr<PortCore> port, PeerAddress peer,
                                     TlsContext tls, ThreadGroup& threads) {
  return std::make_unique<TcpLink>(std::move(port), std::move(peer), std::move(tls), threads);
}

}  // namespace weightlift
