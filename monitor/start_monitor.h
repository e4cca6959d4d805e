#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "monitor/monitor.h"

namespace weightlift {

// The settings and hooks of StartMonitor.
struct MonitorOptions {
  // The value of --metrics. Port 0 picks one.
  std::string address;
  // The role whose readiness /readyz gives. It is not ready until that role says so.
  MonitorRole role = MonitorRole::kJob;
  // Called with the address, once.
  std::function<void(std::string_view)> log;
  // Asked at each scrape. May be empty.
  std::function<uint64_t()> dropped_log_lines;
};

// Serves /metrics, /healthz and /readyz until the result is destroyed. Null if the address is
// empty. A refusal that names --metrics if it is malformed or cannot be had.
absl::StatusOr<std::unique_ptr<Monitor>> StartMonitor(const MonitorOptions& options);

}  // namespace weightlift
