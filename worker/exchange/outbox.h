#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "base/fallbacks.h"
#include "loader/diagnosis/recorder.h"
#include "transport/transport.h"
#include "weightlift/internal/exchange.pb.h"
#include "worker/exchange/chunk_header.h"

namespace weightlift {

// A chunk to send to one host, with the handles that keep its memory alive.
struct OutgoingMessage {
  ChunkHeader header;
  // Of the payload. It is worked out late if it is needed and missing.
  std::optional<uint64_t> checksum;
  absl::InlinedVector<std::span<const std::byte>, 1> payload;
  // Keeps the payload as it is. Held for as long as the transport may read it.
  std::shared_ptr<void> memory;
  // Held until the message has been taken or given up on.
  std::shared_ptr<void> receipt;
  // The task that it was read for, or 0 if it is relayed.
  uint64_t task = 0;
  // Each new task that repairs tries a host that was given up on again.
  bool repairs = false;
  // Set by Post.
  Instant posted;
};

// The sending side of an exchange. It pushes messages to hosts, each under a credit window, through
// a pool of links that rotates if there are more hosts than links. A link that fails is tried
// again. After that its host is given up on, and left to say what it lacks. Thread-safe, and no
// call waits.
class Outbox {
 public:
  // The number of hosts, and the limits on windows and links.
  struct Options {
    uint32_t hosts = 0;
    // Where the rotation starts, so that senders do not all turn to the same hosts at once.
    uint32_t first_host = 0;
    // The credit window: what may be on its way to one host. One message always may. Its bytes
    // rise from the first figure to the second for as long as that makes messages no slower.
    uint64_t least_window_bytes = 0;
    uint64_t window_bytes = 0;
    uint32_t window_messages = 0;
    uint32_t max_links = 0;
    // Called from the outbox's thread with each host that it gives up on.
    std::function<void(uint32_t host)> on_give_up;
    std::shared_ptr<Recorder> recorder = std::make_shared<Recorder>();
  };

  // `port` and `fallbacks` outlive it. Every host is absent at first.
  Outbox(Port& port, Options options, Fallbacks& fallbacks);

  // By host. Messages to a host with an empty address are dropped.
  void SetAddresses(std::vector<std::string> addresses);

  // Whether messages to the host are likely to need a checksum.
  bool NeedsChecksum(uint32_t host) const { return !shares_memory_[host]; }

  void Post(uint32_t host, OutgoingMessage message);

  // Drops the relayed messages that are waiting, and from now on those of tasks before this one.
  void Withdraw(uint64_t before_task);

  // Fills in the bytes sent and their rate, and the recipients that it has waited for longest.
  void Report(internal::ExchangeState& state) const;
  // Ends the spans of the messages whose credit has not come back yet, so that a trace that is
  // taken now has all of sent_bytes. A load can be over before the last credit arrives.
  void EndSpans();

 private:
  using Clock = std::chrono::steady_clock;

  // One host's queue, link and credit window.
  struct Recipient {
    std::string address;
    std::deque<OutgoingMessage> queue;
    std::unique_ptr<PeerLink> link;
    // The number of that link, or of the next if there is none.
    uint64_t link_number = 0;
    // What is on its way, and how far the window has grown.
    uint64_t window_bytes = 0;
    uint32_t window_messages = 0;
    uint64_t extra_window_bytes = 0;
    Clock::duration quickest = Clock::duration::max();
    int failures = 0;  // In a row.
    bool given_up = false;
    uint64_t repair = 0;
  };

  // A message that a link has been given.
  struct Flight {
    uint32_t host = 0;
    uint64_t link_number = 0;
    Clock::time_point sent;
    OutgoingMessage message;
  };

  // The summed waits of the messages to one host that have been taken or have failed.
  struct Waits {
    Clock::duration since_posted{};
    Clock::duration in_flight{};
    int64_t messages = 0;
  };

  // A send that the trace does not have yet.
  struct OpenSpan {
    uint32_t host = 0;
    Clock::time_point sent;
    uint64_t bytes = 0;
  };

  // A queue of work for the outbox's thread. Links may add to it for as long as the port is there.
  struct WorkQueue {
    std::mutex mutex;
    std::condition_variable_any added;
    std::vector<std::function<void()>> list;

    void Add(std::function<void()> work);
  };

  // The rest is for that thread.
  void Run(const std::stop_token& stop);
  void Readdress(uint32_t host, std::string address);
  void Enqueue(uint32_t host, OutgoingMessage message);
  void OnSendDone(uint64_t flight, const absl::Status& status);
  void Measure(uint64_t flight, uint32_t host, const OutgoingMessage& message,
               Clock::time_point sent);
  void Resize(Recipient& recipient, uint64_t bytes, Clock::duration took) const;
  void Fail(uint32_t host, const absl::Status& status, Clock::duration waited);
  void Unlink(uint32_t host);
  // Forgets the messages that are due to the host.
  void Abandon(uint32_t host);
  void Rotate();
  void Push(uint32_t host);

  Port& port_;
  const Options options_;
  Fallbacks& fallbacks_;
  const std::shared_ptr<WorkQueue> work_queue_ = std::make_shared<WorkQueue>();
  std::vector<std::atomic<bool>> shares_memory_;  // By host, as of its latest link.
  mutable std::mutex waits_mutex_;
  uint64_t sent_bytes_ = 0;
  uint64_t ended_bytes_ = 0;  // Of those, the ones that are no longer in flight.
  // The time for which any were in flight, up to `counted_`.
  Clock::duration sending_{};
  Clock::time_point counted_;
  std::map<uint32_t, Waits> waits_;          // By host.
  std::map<uint64_t, OpenSpan> open_spans_;  // By flight.

  std::map<uint64_t, Flight> flights_;
  uint64_t last_flight_ = 0;
  uint64_t withdrawn_before_ = 0;
  std::vector<Recipient> recipients_;
  std::set<uint32_t> linked_;
  std::set<uint32_t> waiting_;                     // For a link.
  std::map<uint32_t, Clock::time_point> resting_;  // After a failure, until then.
  uint32_t turn_;

  std::jthread thread_;  // Last: it uses all of the above.
};

}  // namespace weightlift
