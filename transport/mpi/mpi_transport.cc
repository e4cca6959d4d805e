#include "transport/mpi/mpi_transport.h"

#include <poll.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <optional>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/clock.h"
#include "base/machine.h"
#include "base/status.h"
#include "transport/mpi/mpi_traffic.h"
#include "transport/shm/shared_memory_transport.h"

namespace weightlift {
namespace {

constexpr std::string_view kRankScheme = "rank:";

// MPI moves bytes only while it is called, and has no way to sleep until it could. It does not say
// whether a call moved any, but one that did takes longer than this.
constexpr absl::Duration kIdleTurn = absl::Microseconds(40);
constexpr absl::Duration kFirstNap = absl::Microseconds(20);
constexpr absl::Duration kLongestNapWhileMoving = absl::Microseconds(500);
constexpr absl::Duration kLongestIdleNap = absl::Milliseconds(2);

absl::Duration ThreadTime() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return absl::DurationFromTimespec(time);
}

// A link to one rank. MPI has no connections to close, and cannot cancel a send.
class MpiLink final : public PeerLink {
 public:
  MpiLink(MpiTraffic& traffic, std::shared_ptr<PortCore> port, int to)
      : traffic_(traffic), port_(std::move(port)), to_(to) {}

  void Send(const Label& label, Fragments payload, Done done) override {
    traffic_.Send(to_, port_->options().load, label, payload,
                  port_->Outbound(payload, std::move(done)));
  }

 private:
  MpiTraffic& traffic_;
  const std::shared_ptr<PortCore> port_;
  const int to_;
};

// Whether the user has told Open MPI to use only some ways, and shared memory is not among them.
bool IsSharedMemoryRuledOut() {
  const std::string ways = EnvironmentVariable("OMPI_MCA_btl");
  return !ways.empty() && !ways.starts_with('^') && !absl::StrContains(ways, "sm") &&
         !absl::StrContains(ways, "vader");
}

// The Transport over MPI, whose addresses name ranks.
class MpiTransport final : public Transport {
 public:
  MpiTransport(std::shared_ptr<MpiTraffic> traffic, int rank, int size)
      : traffic_(std::move(traffic)), rank_(rank), size_(size) {
    own_.network = absl::StrCat(kRankScheme, rank_);
    if (!IsSharedMemoryRuledOut()) shared_memory_.emplace(own_, traffic_->ports());
  }

  std::string address() const override { return own_.Serialize(); }

  absl::StatusOr<std::unique_ptr<Port>> Open(PortOptions options, Fallbacks& fallbacks) override {
    WL_ASSIGN_OR_RETURN(PortMemory memory,
                        shared_memory_.has_value()
                            ? shared_memory_->MemoryFor(options, fallbacks)
                            : PortMemory::Private(options.outbound_bytes, fallbacks));
    return traffic_->ports().Open(std::move(options), std::move(memory),
                                  std::bind_front(&MpiTransport::Connect, this), fallbacks);
  }

 private:
  std::unique_ptr<PeerLink> Connect(const std::shared_ptr<PortCore>& port,
                                    std::string_view address) {
    const PeerAddress peer = PeerAddress::Parse(address).value_or(PeerAddress());
    std::string_view rank = peer.network;
    int to = 0;
    if (!absl::ConsumePrefix(&rank, kRankScheme) || !absl::SimpleAtoi(rank, &to) || to < 0 ||
        to >= size_) {
      return NewFailedLink(GarbledAddressError());
    }
    if (to == rank_) return NewInnerLink(port, traffic_->ports().Find(port->options().load));
    if (shared_memory_.has_value()) {
      if (std::unique_ptr<PeerLink> link = shared_memory_->Connect(port, peer)) return link;
    }
    return std::make_unique<MpiLink>(*traffic_, port, to);
  }

  const std::shared_ptr<MpiTraffic> traffic_;
  const int rank_;
  const int size_;
  PeerAddress own_ = PeerAddress::New();
  std::optional<SharedMemoryTransport> shared_memory_;
};

// An MpiPump that polls MPI, and backs off exponentially while nothing moves.
class NappingPump final : public MpiPump {
 public:
  explicit NappingPump(const Group& group)
      : group_(group), traffic_(std::make_shared<MpiTraffic>(*group.library())) {}
  ~NappingPump() override { traffic_->Leave(); }

  std::unique_ptr<Transport> NewTransport() override {
    return std::make_unique<MpiTransport>(traffic_, group_.rank(), group_.size());
  }

  void Wait(const Waker& waker, absl::Duration timeout) override {
    const absl::Time deadline = SteadyNow() + timeout;
    do {
      const absl::Duration before = ThreadTime();
      const bool moved =
          traffic_->Turn() || (traffic_->IsMoving() && ThreadTime() - before > kIdleTurn);
      nap_ = moved ? absl::ZeroDuration()
                   : std::clamp(2 * nap_, kFirstNap,
                                traffic_->IsMoving() ? kLongestNapWhileMoving : kLongestIdleNap);
      std::array<pollfd, 2> wakers = {{{waker.fd(), POLLIN}, {traffic_->waker().fd(), POLLIN}}};
      const timespec limit =
          absl::ToTimespec(std::clamp(deadline - SteadyNow(), absl::ZeroDuration(), nap_));
      if (ppoll(wakers.data(), wakers.size(), &limit, nullptr) <= 0) continue;
      if (wakers[1].revents != 0) traffic_->waker().Wait(absl::ZeroDuration());
      if (wakers[0].revents != 0) return waker.Wait(absl::ZeroDuration());
    } while (SteadyNow() < deadline);
  }

 private:
  const Group& group_;
  const std::shared_ptr<MpiTraffic> traffic_;
  absl::Duration nap_;
};

}  // namespace

std::unique_ptr<MpiPump> MpiPump::Join(const Group& group) {
  return group.size() > 1 ? std::make_unique<NappingPump>(group) : nullptr;
}

}  // namespace weightlift
