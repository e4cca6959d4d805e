#include "monitor/start_monitor.h"

#include <map>
#include <mutex>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/status.h"
#include "base/text.h"
#include "monitor/coordinator_metrics.h"
#include "monitor/page_server.h"
#include "monitor/worker_metrics.h"

namespace weightlift {
namespace {

// Generous, since a restart loses resident weights, and planning holds up a coordinator's loop.
constexpr absl::Duration kLongestTurn = absl::Seconds(60);

Page ProbeAnswer(std::string_view why_not) {
  if (why_not.empty()) return {.body = "ok\n"};
  return {.status = "503 Service Unavailable", .body = absl::StrCat(Printable(why_not), "\n")};
}

// The Monitor that serves /metrics, /healthz and /readyz from a PageServer.
class HttpMonitor final : public Monitor {
 public:
  explicit HttpMonitor(const MonitorOptions& options)
      : role_(options.role), dropped_log_lines_(options.dropped_log_lines) {}

  absl::Status Listen(const MonitorOptions& options) {
    WL_ASSIGN_OR_RETURN(NetworkAddress address, NetworkAddress::Parse(options.address));
    WL_ASSIGN_OR_RETURN(
        server_, PageServer::Start(address, [this](std::string_view path) { return Get(path); }));
    address.port = server_->port();
    options.log(absl::StrCat("serving metrics on ", address.ToString()));
    return absl::OkStatus();
  }

  void SetReadiness(MonitorRole role, std::string why_not) override {
    const std::scoped_lock lock(mutex_);
    if (role == role_) why_not_ready_ = std::move(why_not);
  }

  void NoteTurn(MonitorRole role, absl::Time when) override {
    const std::scoped_lock lock(mutex_);
    turns_[role] = when;
  }

  void ObserveWorker(const internal::WorkerMessage& message) override {
    worker_.Observe(message, SteadyNow());
  }
  void ObserveConnection(bool registered) override { worker_.ObserveConnection(registered); }
  void ObserveSnapshot(FleetSnapshot snapshot) override {
    coordinator_.Observe(std::move(snapshot));
  }
  void ObserveLoad(const EndedLoad& load) override { coordinator_.Observe(load); }

 private:
  Page Get(std::string_view path) const {
    if (path == "/metrics") {
      Exposition out;
      coordinator_.AddTo(out);
      worker_.AddTo(out, SteadyNow());
      if (dropped_log_lines_) {
        out.Counter("log_dropped_lines_total", "Lines of the log that stderr did not take.")
            .Add(dropped_log_lines_());
      }
      return {.type = "text/plain; version=0.0.4; charset=utf-8", .body = out.Text()};
    }
    const std::scoped_lock lock(mutex_);
    if (path == "/healthz") return ProbeAnswer(WhyNotHealthy());
    if (path == "/readyz") {
      return ProbeAnswer(why_not_ready_.empty() ? WhyNotHealthy() : why_not_ready_);
    }
    return {.status = "404 Not Found", .body = "try /metrics, /healthz or /readyz\n"};
  }

  std::string WhyNotHealthy() const {
    for (const auto& [role, turn] : turns_) {
      const absl::Duration still = SteadyNow() - turn;
      if (still <= kLongestTurn) continue;
      return absl::StrCat("the main loop has stood still for ",
                          absl::FormatDuration(absl::Trunc(still, absl::Seconds(1))));
    }
    return "";
  }

  const MonitorRole role_;
  const std::function<uint64_t()> dropped_log_lines_;
  WorkerMetrics worker_;
  CoordinatorMetrics coordinator_;
  mutable std::mutex mutex_;
  std::string why_not_ready_ = "starting";
  std::map<MonitorRole, absl::Time> turns_;
  std::unique_ptr<PageServer> server_;  // Last: its thread uses all of the above.
};

}  // namespace

absl::StatusOr<std::unique_ptr<Monitor>> StartMonitor(const MonitorOptions& options) {
  if (options.address.empty()) return nullptr;
  auto monitor = std::make_unique<HttpMonitor>(options);
  WL_RETURN_IF_ERROR(Annotate(monitor->Listen(options), "--metrics"));
  return monitor;
}

}  // namespace weightlift
