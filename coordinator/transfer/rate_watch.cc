#include "coordinator/transfer/rate_watch.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/text.h"

namespace weightlift {
namespace {

// A link that has been busy for less than this says nothing yet.
constexpr double kLeastBusySeconds = 0.1;
// How far back it looks for a change in the rates.
constexpr absl::Duration kRecent = absl::Seconds(2);
// A change of strategy must save this much, in both ways. Going back must save more.
constexpr double kLeastSavedSeconds = 0.2;
constexpr double kLeastSpeedUp = 1.05;
constexpr double kLeastSpeedUpBack = 1.25;

}  // namespace

RateWatch::Sample RateWatch::SampleOf(ExchangeStates states, absl::Time now) {
  Sample sample{.time = now};
  for (const internal::ExchangeState* state : states) {
    sample.rates.push_back(state->rates());
    sample.storage_bytes += state->counts().storage_bytes();
  }
  return sample;
}

bool RateWatch::Observe(ExchangeStates states, bool steady, double left, absl::Time now) {
  began_ = std::min(began_, now);
  if (!steady || stage_ == Stage::kExchangeAgain) {
    first_ = recent_ = {};
    return false;
  }
  Sample sample = SampleOf(states, now);
  if (first_.rates.empty()) first_ = recent_ = sample;
  const bool is_due = now - recent_.time >= kRecent;
  if (stage_ == Stage::kExchange) {
    storage_rate_ = least_link_seconds_ = 0;
    for (const internal::ExchangeState::Rates& rates : sample.rates) {
      if (rates.read_seconds() <= 0) continue;
      storage_rate_ += static_cast<double>(rates.read_bytes()) / rates.read_seconds();
    }
    MeasureLinks(first_, sample);
    MeasureLinks(recent_, sample);
  } else if (is_due) {
    storage_rate_ = static_cast<double>(sample.storage_bytes - recent_.storage_bytes) /
                    absl::ToDoubleSeconds(now - recent_.time);
  } else {
    return false;
  }
  if (is_due) recent_ = std::move(sample);
  if (!IsWorthLeaving(left)) return false;

  const std::string after = absl::StrFormat("after %.1f s", absl::ToDoubleSeconds(now - began_));
  if (stage_ == Stage::kExchange) {
    history_ =
        absl::StrCat("Storage gave ", FormatRate(storage_rate_), " and a host's links at most ",
                     FormatRate(link_rate_), ", so ", after, " the hosts read for themselves.");
  } else {
    absl::StrAppend(&history_, " Storage then gave ", FormatRate(storage_rate_), ", so ", after,
                    " they went back to the exchange.");
  }
  stage_ = stage_ == Stage::kExchange ? Stage::kLocal : Stage::kExchangeAgain;
  first_ = recent_ = {};
  return true;
}

void RateWatch::MeasureLinks(const Sample& from, const Sample& to) {
  for (size_t host = 0; host < to.rates.size(); ++host) {
    const double seconds = to.rates[host].sending_seconds() - from.rates[host].sending_seconds();
    if (seconds < kLeastBusySeconds) continue;
    const auto delivered =
        static_cast<double>(to.rates[host].delivered_bytes() - from.rates[host].delivered_bytes());
    const double most_rate =
        (delivered + static_cast<double>(to.rates[host].bytes_in_flight())) / seconds;
    const auto bytes = static_cast<double>(volumes_.sends[host]);
    if (most_rate <= 0 || bytes / most_rate <= least_link_seconds_) continue;
    link_rate_ = most_rate;
    least_link_seconds_ = bytes / most_rate;
    most_link_seconds_ = bytes * seconds / std::max(delivered, 1.0);
  }
}

bool RateWatch::IsWorthLeaving(double left) const {
  if (storage_rate_ <= 0) return false;
  const double local = static_cast<double>(volumes_.local_reads) / storage_rate_;
  const double exchange = std::max(static_cast<double>(volumes_.exchange_reads) / storage_rate_,
                                   reads_locally() ? most_link_seconds_ : least_link_seconds_);
  const auto [present, other] =
      reads_locally() ? std::pair(local, exchange) : std::pair(exchange, local);
  return present > other * (reads_locally() ? kLeastSpeedUpBack : kLeastSpeedUp) &&
         (present - other) * left > kLeastSavedSeconds;
}

std::string RateWatch::Describe() const {
  if (!history_.empty() || storage_rate_ <= 0) return history_;
  return absl::StrCat("Storage gave ", FormatRate(storage_rate_),
                      link_rate_ > 0 ? " and a host's links at most " + FormatRate(link_rate_) : "",
                      ", so the exchange stayed the quicker way.");
}

}  // namespace weightlift
