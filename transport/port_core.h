// What the ports of all transports have in common: memory, room for arrivals, and an end to
// callbacks.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"
#include "transport/transport.h"

namespace weightlift {

// A port's payload memory, and what keeps it mapped.
struct PortMemory {
  // Memory of this process alone, in huge pages where the system grants them.
  static absl::StatusOr<PortMemory> Private(uint64_t bytes, Fallbacks& fallbacks);

  std::span<std::byte> bytes;
  std::shared_ptr<void> owner;
  // If other processes can map it, a sealed memfd that `owner` keeps open.
  int fd = -1;
  // If set, as Port::MakeResident, by offset and size.
  std::function<void(uint64_t, uint64_t)> make_resident;
};

// The state behind a Port: its memory, its slots for inbound messages and its callbacks.
// Thread-safe. Links and messages keep it, and so its memory, past the port.
class PortCore : public std::enable_shared_from_this<PortCore> {
 public:
  // Room for one inbound message, by its number. Releasing it may run a waiter, so hold no lock
  // then.
  using Slot = std::shared_ptr<const uint32_t>;

  PortCore(PortOptions options, PortMemory outbound, PortMemory inbound);

  const PortOptions& options() const { return options_; }
  const PortMemory& outbound() const { return outbound_; }
  const PortMemory& inbound() const { return inbound_; }
  // The slot's share of the inbound memory.
  std::span<std::byte> RoomOf(const Slot& slot) const {
    return inbound_.bytes.subspan(*slot * options_.message_bytes, options_.message_bytes);
  }

  // Gives `waiter` a slot, first come, first served: perhaps at once, else on the thread that frees
  // a slot. A port that closes gives null.
  void AwaitSlot(std::function<void(Slot)> waiter);

  // Makes an Arrival. `on_gone` is called when that is destroyed, or with false if the port has
  // closed, and should own what `payload` points into.
  void Deliver(Slot slot, const Label& label, std::vector<std::span<const std::byte>> payload,
               absl::AnyInvocable<void(bool delivered)> on_gone, bool shared = false);

  // Checks Send's preconditions. The result calls `done` unless the port has closed, and keeps the
  // payload mapped.
  PeerLink::Done Outbound(Fragments payload, PeerLink::Done done);

  // Stops further callbacks, and waits for those that are running.
  void Close();

 private:
  void Serve(std::unique_lock<std::mutex> lock);
  void IfOpen(absl::FunctionRef<void()> callback);

  const PortOptions options_;
  const PortMemory outbound_;
  const PortMemory inbound_;
  std::mutex mutex_;
  std::condition_variable quiet_;
  std::vector<uint32_t> free_;
  std::deque<std::function<void(Slot)>> waiters_;
  bool serving_ = false;
  bool closed_ = false;
  int callbacks_ = 0;
};

// A table of one transport's ports, by load. Thread-safe, and it outlives them.
class PortTable {
 public:
  using Connector = std::function<std::unique_ptr<PeerLink>(const std::shared_ptr<PortCore>& from,
                                                            const std::string& address)>;

  // ALREADY_EXISTS for a second receiving port of a load.
  absl::StatusOr<std::unique_ptr<Port>> Open(PortOptions options, PortMemory outbound,
                                             Connector connect, Fallbacks& fallbacks);

  // The load's receiving port, or null.
  std::shared_ptr<PortCore> Find(uint64_t load) const;

 private:
  class Entry;

  mutable std::mutex mutex_;
  std::map<uint64_t, std::shared_ptr<PortCore>> receiving_;
};

// Why a receiver will deliver no more of a link's messages.
enum class Refusal : uint8_t { kWrongToken, kNoSuchPort, kOversize, kCannotMap, kNonsense };
absl::Status ErrorOf(Refusal refusal);

absl::Status LinkClosedError();
absl::Status GarbledAddressError();

// A link that fails every message with `error`.
std::unique_ptr<PeerLink> NewFailedLink(absl::Status error);

// A link within one process, so that Arrivals point at the very payloads. `to` may be null.
std::unique_ptr<PeerLink> NewInnerLink(std::shared_ptr<PortCore> from,
                                       std::shared_ptr<PortCore> to);

}  // namespace weightlift
