#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>

#include "absl/status/statusor.h"
#include "job/update/mirror.h"

namespace weightlift {

// One rank of a subscriber: it fetches versions into a mirror, and relays from that to others. For
// one thread at a time.
class Subscriber {
 public:
  // It listens on `ip`, with TLS if the publisher does, and dials nobody yet. By its `rank` in
  // its group it begins with another of the publisher's ranks than the rest.
  static absl::StatusOr<std::unique_ptr<Subscriber>> Open(std::string publisher,
                                                          const std::string& ip, uint32_t rank = 0);

  const std::string& publisher() const { return publisher_; }

  // The mirror is of that version's layout. From now on it is the one that is relayed.
  absl::StatusOr<internal::UpdateReport> Fetch(const std::shared_ptr<Mirror>& mirror,
                                               uint64_t version, const std::stop_token& stop);

 private:
  Subscriber(std::string publisher, uint32_t rank)
      : publisher_(std::move(publisher)), rank_(rank) {}

  absl::Status Relay(const internal::UpdateRequest& request, MessageStream& stream);

  const std::string publisher_;
  const uint32_t rank_;
  std::string address_;
  std::mutex mutex_;
  std::weak_ptr<Mirror> mirror_;
  std::optional<MessageServer> server_;  // Last: its threads use the above.
};

}  // namespace weightlift
