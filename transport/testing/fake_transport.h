// Transports within one process, with faults on demand.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "transport/transport.h"

namespace weightlift {

// An in-process network of fake transports, with a hook that injects faults. Thread-safe. It
// outlives its transports, which are numbered from 0 as they are made. Messages are copied, and
// arrive in several uneven fragments, within Send if the receiver has room.
class FakeNetwork {
 public:
  // A message, as it is being sent. The hook may change the label and the payload.
  struct Message {
    int from = 0;
    int to = 0;
    uint64_t load = 0;
    Label& label;
    std::span<std::byte> payload;
  };

  // What the hook decides to do with a message.
  enum class Fate : uint8_t {
    kDeliver,
    // The link fails with UNAVAILABLE for all its messages, those to come too. This one is lost.
    kCutBefore,
    // The same, but this one arrives, even if it must wait for room.
    kCutAfter,
    // It waits for Release, and others overtake it. If its link ends first, it is lost.
    kHold,
  };

  // Called within Send, under no lock, and so by several senders at once.
  using Hook = std::function<Fate(const Message&)>;

  FakeNetwork();
  ~FakeNetwork();

  std::unique_ptr<Transport> NewTransport();

  void SetHook(Hook hook);

  // Lets the held messages go on. Returns how many there were.
  int Release();
  int held() const;

  // Counts of the links that this transport's ports have made.
  int MostLinksAtOnce(int transport) const;
  int LinksMade(int transport) const;

 private:
  struct State;
  class Link;
  class Node;

  const std::unique_ptr<State> state_;
};

}  // namespace weightlift
