// States that real processes cannot be put in. tests/monitoring/test_metrics.py has the rest.
#include <arpa/inet.h>
#include <sys/socket.h>

#include <array>
#include <string>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/descriptor.h"
#include "base/testing.h"
#include "base/totals.h"
#include "monitor/start_monitor.h"
#include "monitor/worker_metrics.h"
#include "weightlift/internal/control.pb.h"

namespace weightlift {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::StartsWith;

// A monitor on a loopback port, and a minimal HTTP client.
class MonitorTest : public ::testing::Test {
 protected:
  std::string Get(std::string_view path) const {
    const Descriptor client(socket(AF_INET, SOCK_STREAM, 0));
    const sockaddr_in address{
        .sin_family = AF_INET, .sin_port = htons(port_), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    EXPECT_EQ(connect(client.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address),
              0);
    const std::string request = absl::StrCat("GET ", path, " HTTP/1.1\r\n\r\n");
    EXPECT_EQ(write(client.get(), request.data(), request.size()), std::ssize(request));
    std::string response;
    std::array<char, 4096> bytes{};
    for (ssize_t got = 0; (got = read(client.get(), bytes.data(), bytes.size())) > 0;) {
      response.append(bytes.data(), got);
    }
    return response;
  }

  int port_ = 0;
  const std::unique_ptr<Monitor> monitor_ =
      StartMonitor({.address = "0",
                    .role = MonitorRole::kJob,
                    .log =
                        [this](std::string_view line) {
                          port_ = std::stoi(std::string(line.substr(line.rfind(':') + 1)));
                        }})
          .value();
};

TEST_F(MonitorTest, EitherLoopThatStandsStillFailsBothProbes) {
  monitor_->SetReadiness(MonitorRole::kJob, "");
  monitor_->NoteTurn(MonitorRole::kCoordinator, SteadyNow());
  monitor_->NoteTurn(MonitorRole::kWorker, SteadyNow() - absl::Minutes(2));
  for (const char* probe : {"/healthz", "/readyz"}) {
    EXPECT_THAT(Get(probe), AllOf(StartsWith("HTTP/1.1 503"), HasSubstr("stood still for 2m")));
  }
  monitor_->NoteTurn(MonitorRole::kWorker, absl::InfiniteFuture());
  EXPECT_THAT(Get("/healthz"), StartsWith("HTTP/1.1 200"));
}

TEST_F(MonitorTest, ReadinessIsOneRolesToSay) {
  monitor_->SetReadiness(MonitorRole::kWorker, "");
  EXPECT_THAT(Get("/readyz"), AllOf(StartsWith("HTTP/1.1 503"), HasSubstr("starting")));
  monitor_->SetReadiness(MonitorRole::kJob, "");
  monitor_->SetReadiness(MonitorRole::kCoordinator, "draining");
  EXPECT_THAT(Get("/readyz"), StartsWith("HTTP/1.1 200"));
}

TEST_F(MonitorTest, AnyNameStaysInItsLabel) {
  monitor_->ObserveSnapshot({.workers = {{"w", {{"a\"b\nc\xff", {.resident_bytes = 7}}}}}});
  EXPECT_THAT(Get("/metrics"), HasSubstr(R"({worker="w",device="a\"b\\x0ac\\xff"} 7)"));
}

std::string TextOf(const WorkerMetrics& metrics, absl::Time now) {
  Exposition out;
  metrics.AddTo(out, now);
  return out.Text();
}

TEST(WorkerMetricsTest, TheRateIsOfTheLastSeconds) {
  WorkerMetrics metrics;
  internal::WorkerMessage state;
  state.mutable_state();
  absl::Time now = absl::UnixEpoch();
  for (const int rate : {1000, 20, 0}) {
    for (int second = 0; second < 10; ++second) {
      Totals().direct_bytes += rate / 2;
      Totals().received_bytes += rate / 2;
      metrics.Observe(state, now += absl::Seconds(1));
    }
    EXPECT_THAT(TextOf(metrics, now), HasSubstr(absl::StrCat("bytes_per_second ", rate, "\n")));
  }
}

TEST(WorkerMetricsTest, ARepeatedAnswerIsOneLoad) {
  WorkerMetrics metrics;
  internal::WorkerMessage state;
  state.mutable_state()->add_load_tasks()->set_load(5);
  internal::WorkerMessage staged;
  staged.mutable_staged()->set_load(5);
  for (const auto* message : {&state, &staged, &state, &staged}) metrics.Observe(*message, {});
  EXPECT_THAT(TextOf(metrics, {}), HasSubstr("load_duration_seconds_count 1\n"));
}

}  // namespace
}  // namespace weightlift
