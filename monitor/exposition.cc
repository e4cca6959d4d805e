#include "monitor/exposition.h"

#include <prometheus/text_serializer.h>

#include "absl/strings/str_cat.h"
#include "base/text.h"

namespace weightlift {

Exposition& Exposition::Counter(std::string_view name, std::string_view help) {
  return Begin(prometheus::MetricType::Counter, name, help);
}

Exposition& Exposition::Gauge(std::string_view name, std::string_view help) {
  return Begin(prometheus::MetricType::Gauge, name, help);
}

void Exposition::Histogram(std::string_view name, std::string_view help,
                           const prometheus::Histogram& values) {
  Begin(prometheus::MetricType::Histogram, name, help);
  families_.back().metric.push_back(values.Collect());
}

Exposition& Exposition::Begin(prometheus::MetricType type, std::string_view name,
                              std::string_view help) {
  families_.push_back(
      {.name = absl::StrCat("weightlift_", name), .help = std::string(help), .type = type});
  return *this;
}

Exposition& Exposition::AddSeries(double value, const Labels& labels) {
  prometheus::ClientMetric& series = families_.back().metric.emplace_back();
  series.counter.value = series.gauge.value = value;  // The metric's type says which is read.
  for (const auto& [name, text] : labels) {
    series.label.push_back({.name = std::string(name), .value = Printable(text)});
  }
  return *this;
}

std::string Exposition::Text() const { return prometheus::TextSerializer().Serialize(families_); }

prometheus::Histogram::BucketBoundaries LoadSecondsBuckets() {
  return {0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 60, 120, 300, 600, 1800};
}

void BytesBySource::AddTo(Exposition& out) const {
  out.Add(page_cache, {{"source", "page_cache"}})
      .Add(direct, {{"source", "direct"}})
      .Add(buffered, {{"source", "buffered"}})
      .Add(remote, {{"source", "remote"}})
      .Add(peer, {{"source", "peer"}});
}

}  // namespace weightlift
