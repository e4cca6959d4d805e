#include "transport/port_core.h"

#include <algorithm>
#include <utility>

#include "absl/log/check.h"
#include "base/status.h"
#include "loader/device/host_memory.h"

namespace weightlift {
namespace {

// An Arrival that holds one of its port's slots until it is destroyed.
class SlotArrival final : public Arrival {
 public:
  SlotArrival(PortCore::Slot slot, std::span<std::byte> room, const Label& label,
              std::vector<std::span<const std::byte>> payload,
              absl::AnyInvocable<void(bool)> on_gone, bool shared)
      : slot_(std::move(slot)),
        room_(room),
        label_(label),
        payload_(std::move(payload)),
        on_gone_(std::move(on_gone)),
        shared_(shared) {}
  ~SlotArrival() override { on_gone_(delivered_); }

  const Label& label() const override { return label_; }
  Fragments payload() const override { return payload_; }
  std::span<std::byte> spare_room() const override {
    return payload_.front().data() == room_.data() ? std::span<std::byte>() : room_;
  }
  bool is_shared() const override { return shared_; }
  void MarkDelivered() { delivered_ = true; }

 private:
  PortCore::Slot slot_;  // First, so that it is freed after the payload.
  std::span<std::byte> room_;
  Label label_;
  std::vector<std::span<const std::byte>> payload_;
  absl::AnyInvocable<void(bool)> on_gone_;
  bool shared_;
  bool delivered_ = false;
};

// A link that fails every message with one error.
class FailedLink final : public PeerLink {
 public:
  explicit FailedLink(absl::Status error) : error_(std::move(error)) {}
  void Send(const Label&, Fragments, Done done) override { done(error_); }

 private:
  absl::Status error_;
};

// A link between two ports of one process. It copies no payload.
class InnerLink final : public PeerLink {
 public:
  InnerLink(std::shared_ptr<PortCore> from, std::shared_ptr<PortCore> to)
      : from_(std::move(from)), to_(std::move(to)) {}

  ~InnerLink() override {
    while (const Done done = waiting_->Pop().done) done(LinkClosedError());
  }

  void Send(const Label& label, Fragments payload, Done done) override {
    done = from_->Outbound(payload, std::move(done));
    if (BytesOf(payload) > to_->options().message_bytes) return done(ErrorOf(Refusal::kOversize));
    waiting_->Push({label, {payload.begin(), payload.end()}, std::move(done)});
    to_->AwaitSlot([waiting = waiting_, to = to_](PortCore::Slot slot) {
      Message message = waiting->Pop();
      if (!message.done) return;
      to->Deliver(
          std::move(slot), message.label, std::move(message.payload),
          [done = std::move(message.done)](bool delivered) {
            done(delivered ? absl::OkStatus() : ErrorOf(Refusal::kNoSuchPort));
          },
          /*shared=*/true);
    });
  }

  bool shares_memory() const override { return true; }

 private:
  struct Message {
    Label label{};
    std::vector<std::span<const std::byte>> payload;
    Done done;
  };
  // The messages that wait for a slot. Thread-safe, and it may outlive the link.
  struct Queue {
    void Push(Message message) {
      const std::scoped_lock lock(mutex);
      messages.push_back(std::move(message));
    }
    Message Pop() {
      const std::scoped_lock lock(mutex);
      if (messages.empty()) return {};
      Message first = std::move(messages.front());
      messages.pop_front();
      return first;
    }

    std::mutex mutex;
    std::deque<Message> messages;
  };

  std::shared_ptr<PortCore> from_;
  std::shared_ptr<PortCore> to_;
  std::shared_ptr<Queue> waiting_ = std::make_shared<Queue>();
};

}  // namespace

absl::StatusOr<PortMemory> PortMemory::Private(uint64_t bytes, Fallbacks& fallbacks) {
  if (bytes == 0) return PortMemory{};
  WL_ASSIGN_OR_RETURN(HostMemory memory, HostMemory::Allocate(bytes, fallbacks));
  auto owner = std::make_shared<HostMemory>(std::move(memory));
  return PortMemory{.bytes = owner->span(), .owner = owner};
}

PortCore::PortCore(PortOptions options, PortMemory outbound, PortMemory inbound)
    : options_(std::move(options)), outbound_(std::move(outbound)), inbound_(std::move(inbound)) {
  for (uint32_t slot = options_.inbound_messages; slot > 0; --slot) free_.push_back(slot - 1);
}

void PortCore::AwaitSlot(std::function<void(Slot)> waiter) {
  std::unique_lock lock(mutex_);
  waiters_.push_back(std::move(waiter));
  Serve(std::move(lock));
}

void PortCore::Serve(std::unique_lock<std::mutex> lock) {
  // One thread at a time, or waiters that free their slot at once would nest without bound.
  if (std::exchange(serving_, true)) return;
  while (!waiters_.empty() && (closed_ || !free_.empty())) {
    std::function<void(Slot)> waiter = std::move(waiters_.front());
    waiters_.pop_front();
    Slot slot;
    if (!closed_) {
      slot = Slot(new uint32_t(free_.back()), [self = shared_from_this()](const uint32_t* number) {
        std::unique_lock freeing(self->mutex_);
        self->free_.push_back(*number);
        delete number;
        self->Serve(std::move(freeing));
      });
      free_.pop_back();
    }
    lock.unlock();
    std::exchange(waiter, nullptr)(std::move(slot));
    lock.lock();
  }
  serving_ = false;
}

void PortCore::IfOpen(absl::FunctionRef<void()> callback) {
  std::unique_lock lock(mutex_);
  if (closed_) return;
  ++callbacks_;
  lock.unlock();
  callback();
  lock.lock();
  if (--callbacks_ == 0) quiet_.notify_all();
}

void PortCore::Deliver(Slot slot, const Label& label,
                       std::vector<std::span<const std::byte>> payload,
                       absl::AnyInvocable<void(bool)> on_gone, bool shared) {
  const std::span<std::byte> room = slot == nullptr ? std::span<std::byte>() : RoomOf(slot);
  auto arrival = std::make_unique<SlotArrival>(std::move(slot), room, label, std::move(payload),
                                               std::move(on_gone), shared);
  IfOpen([&] {
    arrival->MarkDelivered();
    options_.on_arrival(std::move(arrival));
  });
}

PeerLink::Done PortCore::Outbound(Fragments payload, PeerLink::Done done) {
  CHECK(!payload.empty() && payload.size() <= kMaxFragments) << payload.size();
  CHECK_LE(BytesOf(payload), options_.message_bytes);
  const std::span<const std::byte> memory = outbound_.bytes;
  for (const std::span<const std::byte> fragment : payload) {
    CHECK(!fragment.empty() && fragment.data() >= memory.data() &&
          fragment.data() + fragment.size() <= memory.data() + memory.size());
  }
  return [self = shared_from_this(), done = std::move(done)](absl::Status status) {
    self->IfOpen([&] { done(std::move(status)); });
  };
}

void PortCore::Close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  quiet_.wait(lock, [&] { return callbacks_ == 0; });
  Serve(std::move(lock));
}

// The Port that callers hold. Destruction takes it out of the table and closes its PortCore.
class PortTable::Entry final : public Port {
 public:
  Entry(PortTable& table, std::shared_ptr<PortCore> core, Connector connect)
      : table_(table), core_(std::move(core)), connect_(std::move(connect)) {}

  ~Entry() override {
    if (core_->options().inbound_messages > 0) {
      const std::scoped_lock lock(table_.mutex_);
      table_.receiving_.erase(core_->options().load);
    }
    core_->Close();
  }

  std::span<std::byte> outbound_memory() const override { return core_->outbound().bytes; }
  std::span<std::byte> inbound_memory() const override { return core_->inbound().bytes; }
  void MakeResident(std::span<std::byte> memory) const override {
    const PortMemory& all = core_->outbound();
    if (all.make_resident) all.make_resident(memory.data() - all.bytes.data(), memory.size());
  }
  std::shared_ptr<void> RetainMemory() const override { return core_->outbound().owner; }
  std::unique_ptr<PeerLink> Connect(const std::string& address) override {
    return connect_(core_, address);
  }

 private:
  PortTable& table_;
  const std::shared_ptr<PortCore> core_;
  const Connector connect_;
};

absl::StatusOr<std::unique_ptr<Port>> PortTable::Open(PortOptions options, PortMemory outbound,
                                                      Connector connect, Fallbacks& fallbacks) {
  WL_ASSIGN_OR_RETURN(
      PortMemory inbound,
      PortMemory::Private(options.inbound_messages * options.message_bytes, fallbacks));
  auto core =
      std::make_shared<PortCore>(std::move(options), std::move(outbound), std::move(inbound));
  const std::scoped_lock lock(mutex_);
  if (core->options().inbound_messages > 0 &&
      !receiving_.emplace(core->options().load, core).second) {
    return absl::AlreadyExistsError("the load has a receiving port already");
  }
  return std::make_unique<Entry>(*this, std::move(core), std::move(connect));
}

std::shared_ptr<PortCore> PortTable::Find(uint64_t load) const {
  const std::scoped_lock lock(mutex_);
  const auto found = receiving_.find(load);
  return found == receiving_.end() ? nullptr : found->second;
}

absl::Status ErrorOf(Refusal refusal) {
  switch (refusal) {
    case Refusal::kWrongToken:
      return absl::UnauthenticatedError("the peer refused the token");
    case Refusal::kNoSuchPort:
      return absl::NotFoundError("the peer is not receiving for this load");
    case Refusal::kOversize:
      return absl::InvalidArgumentError("the message is larger than the peer takes");
    case Refusal::kCannotMap:
      return absl::UnavailableError("the peer cannot map this worker's shared memory");
    default:
      return absl::DataLossError("the peer received a malformed message");
  }
}

absl::Status LinkClosedError() { return absl::CancelledError("the link was closed"); }

absl::Status GarbledAddressError() {
  return absl::InvalidArgumentError("the peer's address is garbled");
}

std::unique_ptr<PeerLink> NewFailedLink(absl::Status error) {
  return std::make_unique<FailedLink>(std::move(error));
}

std::unique_ptr<PeerLink> NewInnerLink(std::shared_ptr<PortCore> from,
                                       std::shared_ptr<PortCore> to) {
  if (to == nullptr) return NewFailedLink(ErrorOf(Refusal::kNoSuchPort));
  return std::make_unique<InnerLink>(std::move(from), std::move(to));
}

}  // namespace weightlift
