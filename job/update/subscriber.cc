#include "job/update/subscriber.h"

#include <atomic>
#include <utility>

#include "base/clock.h"
#include "base/status.h"
#include "job/update/pulls.h"

namespace weightlift {
namespace {

constexpr absl::Duration kProgressInterval = absl::Milliseconds(125);
// A relay with nothing to send yet still gives signs of life.
constexpr absl::Duration kSilenceOfARelay = absl::Seconds(2);
// From the publisher. A chunk that fails its check has no base, so it then comes whole.
constexpr int kMostPasses = 3;
constexpr absl::Duration kLongestTrial = absl::Seconds(1);

// One fetch. It tells rank 0 how it gets on, and pulls from whomever that names.
class Fetching {
 public:
  Fetching(const std::string& publisher, const std::string& own_address, uint32_t rank,
           Mirror& mirror, uint64_t version, std::stop_token stop)
      : publisher_(publisher), rank_(rank), mirror_(mirror), stop_(std::move(stop)) {
    internal::UpdateRequest::Progress& progress = *request_.mutable_progress();
    progress.set_member(own_address);
    progress.set_view(mirror.view());
    progress.set_version(version);
    progress.set_total_bytes(mirror.plan().chunk_bytes);
    progress.set_base_version(mirror.BeginFetch(version));
  }
  Fetching(const Fetching&) = delete;
  Fetching& operator=(const Fetching&) = delete;
  ~Fetching() { mirror_.EndFetch(); }

  absl::StatusOr<internal::UpdateReport> Run() {
    absl::Time relayed_at = absl::InfinitePast();
    for (int passes = 0; !IsWhole();) {
      if (passes == kMostPasses)
        return absl::DataLossError("the weights keep failing the publisher's hashes");
      WL_RETURN_IF_ERROR(Report());
      Pulls pulls(mirror_, request_.progress().version(), source_, rank_, received_);
      WL_ASSIGN_OR_RETURN(const std::optional<absl::Status> ended, Watch(pulls));
      if (!pulls.relay().empty()) relayed_at = SteadyNow();
      if (!ended.has_value() || IsWhole()) continue;
      if (!pulls.relay().empty()) {
        request_.mutable_progress()->set_failed(pulls.relay());
      } else if (ended->ok() || absl::IsDataLoss(*ended)) {
        ++passes;
      } else if (absl::IsNotFound(*ended) && SteadyNow() - relayed_at < kLongestTrial) {
        absl::SleepFor(kProgressInterval);  // It may be sent back to a relay that has the version.
      } else {
        return *ended;
      }
    }
    Report().IgnoreError();  // It only lets latecomers know of this relay.
    internal::UpdateReport report = mirror_.report();
    report.set_received_bytes(received_);
    return report;
  }

 private:
  bool IsWhole() const { return mirror_.report().bytes() == mirror_.plan().chunk_bytes; }

  absl::Status Report() {
    if (control_ == nullptr) {
      auto dialled = MessageStream::Dial(publisher_, stop_);
      WL_RETURN_IF_ERROR(OfPublisher(dialled.status(), publisher_));
      control_ = *std::move(dialled);
    }
    request_.mutable_progress()->set_done_bytes(mirror_.report().bytes());
    request_.mutable_progress()->set_received_bytes(received_);
    const absl::StatusOr<internal::UpdateReply> reply = Ask(*control_, request_);
    WL_RETURN_IF_ERROR(OfPublisher(reply.status(), publisher_));
    request_.mutable_progress()->clear_failed();
    source_ = reply->source();
    return absl::OkStatus();
  }

  // How the pulls have ended, or nothing if another source is to take over.
  absl::StatusOr<std::optional<absl::Status>> Watch(Pulls& pulls) {
    using Ending = std::optional<absl::Status>;
    uint64_t seen = received_;
    for (absl::Time heard = SteadyNow(); source_ == pulls.relay() && !pulls.crowds_followers();) {
      if (Ending ended = pulls.Await(kProgressInterval, stop_)) return ended;
      WL_RETURN_IF_ERROR(Report());
      if (const uint64_t now = received_; std::exchange(seen, now) != now) heard = SteadyNow();
      if (!pulls.relay().empty() && SteadyNow() - heard > kSilenceOfARelay)
        return Ending(absl::UnavailableError("the relay is silent"));
    }
    return Ending();
  }

  const std::string& publisher_;
  const uint32_t rank_;
  Mirror& mirror_;
  const std::stop_token stop_;
  std::unique_ptr<MessageStream> control_;
  internal::UpdateRequest request_;
  std::string source_;
  std::atomic<uint64_t> received_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Subscriber>> Subscriber::Open(std::string publisher,
                                                             const std::string& ip, uint32_t rank) {
  const std::optional<PeerAddress> peer = PeerAddress::Parse(publisher);
  if (!peer.has_value())
    return absl::InvalidArgumentError("that is not the whole `address` of a Publisher");
  std::unique_ptr<Subscriber> self(new Subscriber(std::move(publisher), rank));
  const auto serve = [relay = self.get()](MessageStream& stream) {
    AnswerRequests(stream, [&](const internal::UpdateRequest& request) {
      return relay->Relay(request, stream);
    });
  };
  WL_ASSIGN_OR_RETURN(MessageServer server,
                      MessageServer::Start(ip, /*tls=*/!peer->pin.empty(), serve));
  self->address_ = server.address();
  self->server_ = std::move(server);
  return self;
}

absl::Status Subscriber::Relay(const internal::UpdateRequest& request, MessageStream& stream) {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Mirror> mirror = mirror_.lock();
  lock.unlock();
  return mirror == nullptr ? absl::AbortedError("the relay has nothing")
                           : mirror->Relay(request.pull(), stream);
}

absl::StatusOr<internal::UpdateReport> Subscriber::Fetch(const std::shared_ptr<Mirror>& mirror,
                                                         uint64_t version,
                                                         const std::stop_token& stop) {
  {
    const std::scoped_lock lock(mutex_);
    mirror_ = mirror;
  }
  return Fetching(publisher_, address_, rank_, *mirror, version, stop).Run();
}

}  // namespace weightlift
