#include "transport/testing/fake_transport.h"

#include <algorithm>
#include <deque>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "transport/port_core.h"

namespace weightlift {
namespace {

constexpr std::string_view kScheme = "fake:";

std::vector<std::span<const std::byte>> Shatter(std::span<const std::byte> bytes) {
  std::vector<std::span<const std::byte>> fragments;
  for (const size_t size : {size_t{1}, bytes.size() / 7, size_t{3}, bytes.size() / 2}) {
    if (size == 0 || size >= bytes.size()) continue;
    fragments.push_back(bytes.first(size));
    bytes = bytes.subspan(size);
  }
  fragments.push_back(bytes);
  return fragments;
}

// The messages of one link that are not done.
class Pending {
 public:
  // False if the link has failed, which `done` is then told.
  bool Add(uint64_t id, PeerLink::Done done) {
    std::unique_lock lock(mutex_);
    if (error_.ok()) return dones_.emplace(id, std::move(done)).second;
    lock.unlock();
    done(error_);
    return false;
  }

  bool failed() {
    const std::scoped_lock lock(mutex_);
    return !error_.ok();
  }

  void End(uint64_t id, const absl::Status& status) {
    std::unique_lock lock(mutex_);
    const auto node = dones_.extract(id);
    lock.unlock();
    if (node) node.mapped()(status);
  }

  void Fail(const absl::Status& error) {
    std::unique_lock lock(mutex_);
    error_.Update(error);
    const auto dones = std::exchange(dones_, {});
    lock.unlock();
    for (const auto& [id, done] : dones) done(error);
  }

 private:
  std::mutex mutex_;
  absl::Status error_;
  std::map<uint64_t, PeerLink::Done> dones_;
};

}  // namespace

// What the transports of one network share.
struct FakeNetwork::State {
  struct Member {
    PortTable ports;
    int open_links = 0;
    int most_links = 0;
    int links_made = 0;
  };

  std::mutex mutex;
  std::deque<Member> members;
  Hook hook;
  std::vector<std::function<void()>> held;
};

// A PeerLink that copies each message and lets the hook decide its fate.
class FakeNetwork::Link final : public PeerLink {
 public:
  Link(State& state, int from, int to, std::shared_ptr<PortCore> port)
      : state_(state), from_(from), to_(to), port_(std::move(port)) {
    const std::scoped_lock lock(state_.mutex);
    State::Member& own = state_.members[from_];
    ++own.links_made;
    own.most_links = std::max(own.most_links, ++own.open_links);
  }

  ~Link() override {
    pending_->Fail(LinkClosedError());
    const std::scoped_lock lock(state_.mutex);
    --state_.members[from_].open_links;
  }

  void Send(const Label& label, Fragments payload, Done done) override {
    const uint64_t id = next_id_++;
    if (!pending_->Add(id, port_->Outbound(payload, std::move(done)))) return;
    std::unique_lock lock(state_.mutex);
    const Hook hook = state_.hook;
    const uint64_t load = port_->options().load;
    const std::shared_ptr<PortCore> peer = state_.members[to_].ports.Find(load);
    lock.unlock();
    if (peer == nullptr) return pending_->Fail(ErrorOf(Refusal::kNoSuchPort));
    if (BytesOf(payload) > peer->options().message_bytes)
      return pending_->Fail(ErrorOf(Refusal::kOversize));

    Label sent = label;
    auto copy = std::make_shared<std::vector<std::byte>>();
    for (const auto fragment : payload) copy->insert(copy->end(), fragment.begin(), fragment.end());
    const Fate fate = hook ? hook({from_, to_, load, sent, *copy}) : Fate::kDeliver;
    if (fate == Fate::kCutBefore || fate == Fate::kCutAfter) {
      pending_->Fail(absl::UnavailableError("the link was cut"));
    }
    const auto arrive = [=, pending = pending_](PortCore::Slot slot) {
      if (fate != Fate::kCutAfter && pending->failed()) return;
      peer->Deliver(std::move(slot), sent, Shatter(*copy), [pending, id, copy](bool delivered) {
        pending->End(id, delivered ? absl::OkStatus() : ErrorOf(Refusal::kNoSuchPort));
      });
    };
    if (fate != Fate::kHold) return peer->AwaitSlot(arrive);
    lock.lock();
    state_.held.emplace_back([peer, arrive] { peer->AwaitSlot(arrive); });
  }

 private:
  State& state_;
  const int from_;
  const int to_;
  const std::shared_ptr<PortCore> port_;
  const std::shared_ptr<Pending> pending_ = std::make_shared<Pending>();
  uint64_t next_id_ = 0;
};

// One Transport of the network.
class FakeNetwork::Node final : public Transport {
 public:
  Node(State& state, int number, PortTable& ports)
      : state_(state), number_(number), ports_(ports) {}

  std::string address() const override { return absl::StrCat(kScheme, number_); }

  absl::StatusOr<std::unique_ptr<Port>> Open(PortOptions options, Fallbacks& fallbacks) override {
    WL_ASSIGN_OR_RETURN(PortMemory memory, PortMemory::Private(options.outbound_bytes, fallbacks));
    return ports_.Open(std::move(options), std::move(memory), std::bind_front(&Node::Connect, this),
                       fallbacks);
  }

 private:
  std::unique_ptr<PeerLink> Connect(const std::shared_ptr<PortCore>& port,
                                    std::string_view address) {
    size_t to = 0;
    std::unique_lock lock(state_.mutex);
    if (!absl::ConsumePrefix(&address, kScheme) || !absl::SimpleAtoi(address, &to) ||
        to >= state_.members.size()) {
      return NewFailedLink(GarbledAddressError());
    }
    lock.unlock();
    return std::make_unique<Link>(state_, number_, to, port);
  }

  State& state_;
  const int number_;
  PortTable& ports_;
};

FakeNetwork::FakeNetwork() : state_(std::make_unique<State>()) {}
FakeNetwork::~FakeNetwork() = default;

std::unique_ptr<Transport> FakeNetwork::NewTransport() {
  const std::scoped_lock lock(state_->mutex);
  PortTable& ports = state_->members.emplace_back().ports;
  return std::make_unique<Node>(*state_, state_->members.size() - 1, ports);
}

void FakeNetwork::SetHook(Hook hook) {
  const std::scoped_lock lock(state_->mutex);
  state_->hook = std::move(hook);
}

int FakeNetwork::Release() {
  std::unique_lock lock(state_->mutex);
  const auto held = std::exchange(state_->held, {});
  lock.unlock();
  for (const auto& go_on : held) go_on();
  return static_cast<int>(held.size());
}

int FakeNetwork::held() const {
  const std::scoped_lock lock(state_->mutex);
  return static_cast<int>(state_->held.size());
}

int FakeNetwork::MostLinksAtOnce(int transport) const {
  const std::scoped_lock lock(state_->mutex);
  return state_->members.at(transport).most_links;
}

int FakeNetwork::LinksMade(int transport) const {
  const std::scoped_lock lock(state_->mutex);
  return state_->members.at(transport).links_made;
}

}  // namespace weightlift
