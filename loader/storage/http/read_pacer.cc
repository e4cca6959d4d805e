#include "loader/storage/http/read_pacer.h"

#include <algorithm>
#include <vector>

#include "base/units.h"
#include "loader/storage/http/http_pool.h"

namespace weightlift {
namespace {

constexpr uint64_t kSmallestRequest = kMiB;
constexpr uint64_t kLargestRequest = 16 * kMiB;

constexpr size_t kSamples = 128;
constexpr size_t kFewestPeers = 3;
// Below this size, a try's time is all latency.
constexpr uint64_t kLatencyBytes = 64 * kKiB;
constexpr int kStragglerFactor = 4;
constexpr absl::Duration kEarliestHedge = absl::Seconds(1);
constexpr int64_t kLargestBudget = 32 * kMiB;

}  // namespace

uint64_t ReadPacer::Admit(uint64_t bytes) {
  const std::scoped_lock lock(mutex_);
  outstanding_ += bytes;
  const uint64_t size =
      std::clamp(outstanding_ / kConnectionsPerHost, kSmallestRequest, kLargestRequest);
  return std::max<uint64_t>((bytes + size / 2) / size, bytes > 0 ? 1 : 0);
}

void ReadPacer::Retire(uint64_t bytes) {
  const std::scoped_lock lock(mutex_);
  outstanding_ -= bytes;
}

void ReadPacer::Record(uint64_t bytes, absl::Duration took) {
  const std::scoped_lock lock(mutex_);
  if (recent_.size() == kSamples) recent_.pop_front();
  recent_.push_back({std::max(bytes, kLatencyBytes), took});
  budget_ = std::min(budget_ + static_cast<int64_t>(bytes / 100), kLargestBudget);
}

bool ReadPacer::TakeHedge(uint64_t bytes, uint64_t left, absl::Duration elapsed) {
  if (elapsed < kEarliestHedge) return false;
  const std::scoped_lock lock(mutex_);
  if (budget_ < 0) return false;
  // Much smaller tries say nothing of the rate.
  std::vector<absl::Duration> peers;
  for (const Sample& sample : recent_) {
    const double scale = static_cast<double>(bytes) / static_cast<double>(sample.bytes);
    if (scale <= 4) peers.push_back(sample.took * std::max(scale, 1.0));
  }
  if (peers.size() < kFewestPeers) return false;
  const auto slow = peers.begin() + static_cast<ptrdiff_t>(peers.size() * 3 / 4);
  std::ranges::nth_element(peers, slow);
  if (elapsed < kStragglerFactor * *slow) return false;
  // At its rate so far, the try may be done before another could be.
  if (elapsed * left < *slow * (bytes - left)) return false;
  budget_ -= static_cast<int64_t>(left);
  return true;
}

void ReadPacer::Refund(uint64_t bytes) {
  const std::scoped_lock lock(mutex_);
  budget_ += static_cast<int64_t>(bytes);
}

}  // namespace weightlift
