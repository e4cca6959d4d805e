// One worker's role in an exchange, as a host of the load or as a source peer.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/pipeline/weights.h"
#include "loader/plan/exchange_plan.h"
#include "loader/plan/relays.h"
#include "transport/transport.h"
#include "weightlift/internal/control.pb.h"
#include "worker/exchange/block_source.h"
#include "worker/exchange/overflows.h"
#include "worker/exchange/slots.h"

namespace weightlift {

class ChunkSender;
class Inbox;
class Outbox;
class Readers;
class RelayQueue;
struct ReadBlock;

// One worker's end of an exchange. It reads the blocks that its orders name and gives every host
// its bytes of them, while it puts and relays what other senders give it. Thread-safe, and only
// Fill waits.
class Exchange {
 public:
  // The arguments of Open.
  struct Options {
    uint64_t load = 0;
    // Its Plan outlives the exchange, as do the transport and the progress.
    ExchangePlan plan;
    // This host's rank. None for a source peer, which only sends.
    std::optional<uint32_t> host;
    internal::Topology topology;
    Transport& transport;
    std::shared_ptr<BlockSource> source;
    Progress& progress;
    // Called from any thread when its state is worth reporting at once. It takes no lock.
    std::function<void()> changed;
    // The devices that it fills or sends from: at least one, all of a kind. They outlive the
    // exchange.
    std::vector<Device*> devices;
    // Enough for its own branches, for those that it relays to, and for its machine.
    uint32_t max_links = 2 * kMaxFanOut + 16;
  };

  // From now on others can send to it.
  static absl::StatusOr<std::unique_ptr<Exchange>> Open(Options options);

  // Waits for no peer and for no read that hangs. For the thread that called Fill.
  ~Exchange();

  // The staging memory that Open takes.
  static uint64_t StagingBytes(const ExchangePlan& plan, bool receives);

  void Follow(const internal::Peers& peers);
  void Follow(const internal::Orders& orders);

  // For a host: returns when all its bytes are on its devices. It goes on sending after that,
  // so `weights` is in use until the exchange is destroyed.
  absl::Status Fill(const Weights& weights, const std::stop_token& stop);

  // The first failure to read or to cast. Peers' failures are not this worker's.
  absl::Status error() const;
  internal::ExchangeState State() const;
  // Call it before the recorder's spans are exported.
  void EndSpans();

 private:
  explicit Exchange(Options options);

  absl::Status Start();
  void PinMemory();
  void PassOn(const ReadBlock& block, Track& track, const std::stop_token& stop);
  void Fail(const absl::Status& status);

  const Options options_;
  // The cores where its threads run, and near which its staging memory lies.
  const std::vector<int> cores_;
  Fallbacks fallbacks_;
  Overflows overflows_;

  mutable std::mutex mutex_;
  absl::Status error_;
  uint64_t peers_version_ = 0;
  uint64_t withdrawn_before_ = 0;

  std::optional<RelayRouter> router_;
  std::unique_ptr<Inbox> inbox_;  // Null for a source peer.
  std::unique_ptr<Port> port_;
  std::unique_ptr<Pin> outbound_pin_;
  std::unique_ptr<Pin> inbound_pin_;
  std::unique_ptr<Outbox> outbox_;
  std::unique_ptr<ChunkSender> sender_;
  std::unique_ptr<RelayQueue> relay_queue_;
  std::unique_ptr<Readers> readers_;
};

}  // namespace weightlift
