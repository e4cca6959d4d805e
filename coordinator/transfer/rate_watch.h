// Decides in mid-load, by measured rates, whether the hosts had better read for themselves.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "coordinator/transfer/relay_watch.h"

namespace weightlift {

// A comparison of the two strategies, for an exchange that `auto` has begun on a mounted store.
//
// Storage's rate is that of the first reads, which all hosts make at once. For the links it takes
// the most that they can have carried, so it leaves the exchange only when that is surely slower.
// It goes back once, if storage then turns out slower than it seemed.
class RateWatch {
 public:
  // What the two strategies would move in all.
  struct Volumes {
    uint64_t local_reads = 0;
    uint64_t exchange_reads = 0;
    std::vector<uint64_t> sends;  // By host.
  };

  explicit RateWatch(Volumes volumes) : volumes_(std::move(volumes)) {}

  // `steady` says that all hosts are present and at work, and `left` is the share of the weights
  // that is not on its devices. Returns whether reads_locally has changed.
  bool Observe(ExchangeStates states, bool steady, double left, absl::Time now);

  bool reads_locally() const { return stage_ == Stage::kLocal; }
  // What it has seen and done, as sentences for the report. Empty if the load was too short.
  std::string Describe() const;

 private:
  enum class Stage : uint8_t { kExchange, kLocal, kExchangeAgain };

  // The hosts' counters at one time. Empty while they are not steady.
  struct Sample {
    absl::Time time;
    std::vector<internal::ExchangeState::Rates> rates;
    uint64_t storage_bytes = 0;
  };

  static Sample SampleOf(ExchangeStates states, absl::Time now);
  void MeasureLinks(const Sample& from, const Sample& to);
  // Whether leaving the present strategy saves enough.
  bool IsWorthLeaving(double left) const;

  const Volumes volumes_;
  Stage stage_ = Stage::kExchange;
  absl::Time began_ = absl::InfiniteFuture();
  Sample first_;
  Sample recent_;
  // In bytes a second: storage's for all hosts together, and the link's of the host that would take
  // longest over its sends.
  double storage_rate_ = 0;
  double link_rate_ = 0;
  // The least and the most that all sends would take.
  double least_link_seconds_ = 0;
  double most_link_seconds_ = 0;
  std::string history_;
};

}  // namespace weightlift
