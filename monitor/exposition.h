#pragma once

#include <prometheus/histogram.h>
#include <prometheus/metric_family.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace weightlift {

// The text of one scrape. It is built anew each time, so what has gone leaves no series behind.
class Exposition {
 public:
  using Labels = std::vector<std::pair<std::string_view, std::string_view>>;

  // Each starts a metric, named "weightlift_" and `name`, to which Add gives series.
  Exposition& Counter(std::string_view name, std::string_view help);
  Exposition& Gauge(std::string_view name, std::string_view help);
  // The labels' values may be any bytes.
  template <typename Number>
  Exposition& Add(Number value, const Labels& labels = {}) {
    return AddSeries(static_cast<double>(value), labels);
  }

  void Histogram(std::string_view name, std::string_view help, const prometheus::Histogram& values);

  std::string Text() const;

 private:
  Exposition& Begin(prometheus::MetricType type, std::string_view name, std::string_view help);
  Exposition& AddSeries(double value, const Labels& labels);

  std::vector<prometheus::MetricFamily> families_;
};

// The histogram buckets for the seconds that a load takes.
prometheus::Histogram::BucketBoundaries LoadSecondsBuckets();

// Counts of the bytes taken in, by where they came from.
struct BytesBySource {
  uint64_t page_cache = 0;
  uint64_t direct = 0;
  uint64_t buffered = 0;
  uint64_t remote = 0;
  uint64_t peer = 0;

  uint64_t Sum() const { return page_cache + direct + buffered + remote + peer; }
  // Adds them as the series of the current metric.
  void AddTo(Exposition& out) const;
};

}  // namespace weightlift
