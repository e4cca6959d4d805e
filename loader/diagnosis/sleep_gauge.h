#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>

#include "base/descriptor.h"

namespace weightlift {

// A measure of how long its thread was blocked, as opposed to running or waiting for a core. That
// is what separates a read that waits for storage from one that copies out of the page cache.
class SleepGauge {
 public:
  using Duration = std::chrono::steady_clock::duration;

  // Starts an interval. Those of one `kind` are taken to sleep for a similar share of their time.
  void Begin(const void* kind, std::chrono::steady_clock::time_point now);
  // The part of `elapsed`, the time since Begin, that the thread slept. Asking the kernel takes
  // microseconds, so of many short intervals it measures a sample and infers the rest.
  Duration End(Duration elapsed);

 private:
  // The thread's totals: time running or waiting for a core, and voluntary context switches.
  struct Reading {
    Duration awake{};
    int64_t sleeps = 0;
  };

  // When to measure a kind of interval next, and the share of the last one that was slept.
  struct Sample {
    std::chrono::steady_clock::time_point next;
    double share = 0;
  };

  Reading Read();

  std::optional<Descriptor> schedstat_;  // Opened on first use.
  Reading last_;
  std::map<const void*, Sample> samples_;  // By kind.
  Sample* sample_ = nullptr;               // Of the present interval.
  bool sampling_ = false;
};

}  // namespace weightlift
