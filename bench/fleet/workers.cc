// Many simulated workers in one process, each on a connection of its own.
//
// Usage: workers PORT WORKERS DEVICES STAGING_SECONDS
//
// Prints a line before they connect and one once all have. When the coordinator has gone, prints as
// JSON when the first and the last worker saw each event, and the most peers that any had in the
// exchange.
#include <algorithm>
#include <atomic>
#include <iostream>
#include <latch>
#include <list>
#include <optional>
#include <set>
#include <thread>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/str_format.h"
#include "base/clock.h"
#include "bench/fleet/simulated_worker.h"
#include "loader/checkpoint/manifest_wire.h"
#include "loader/plan/record.h"
#include "loader/plan/wants.h"
#include "transport/grpc/connection.h"
#include "transport/grpc/frames.h"
#include "weightlift/internal/fleet.grpc.pb.h"

namespace weightlift {
namespace {

// A simulated worker and its stream to the coordinator.
struct Connected {
  grpc::ClientContext call;
  std::unique_ptr<grpc::ClientReaderWriter<internal::Frame, internal::Frame>> stream;
  std::optional<SimulatedWorker> worker;
};

// Prints the most recipients and senders that any host has, by the plan and the first orders.
void PrintPeers(const internal::Command::Prepare& prepare, const std::vector<Connected>& fleet) {
  const auto manifest =
      std::make_shared<const Manifest>(DecodeManifest(prepare.manifest()).value());
  const Plan plan = PlanOfRecord(manifest, prepare.record()).value();
  const ExchangePlan exchange(plan);
  const Wants wants(exchange, kStorageSource, exchange.AllDevices(), Wants::Detail::kHosts);
  std::vector<size_t> senders(fleet.size());
  size_t most_recipients = 0;
  for (uint32_t sender = 0; sender < fleet.size(); ++sender) {
    std::set<const Want*> served;
    for (const internal::Task& task : fleet[sender].worker->first_orders().tasks()) {
      const auto& runs = task.blocks().runs();
      for (int i = 0; i < runs.size(); i += 2) {
        for (uint64_t block = runs[i]; block < runs[i + 1]; ++block) {
          for (const BlockCopy& block_copy : wants.In(block)) served.insert(block_copy.want);
        }
      }
    }
    std::set<uint32_t> recipients;
    for (const Want* want : served) recipients.insert(want->hosts.begin(), want->hosts.end());
    recipients.erase(sender);
    for (const uint32_t host : recipients) ++senders[host];
    most_recipients = std::max(most_recipients, recipients.size());
  }
  std::cout << absl::StrFormat(R"("recipients": %d, "senders": %d)", most_recipients,
                               std::ranges::max(senders));
}

void PrintMarks(const std::vector<Connected>& fleet) {
  std::map<std::string, std::set<double>> times;
  for (const Connected& one : fleet) {
    for (const auto& [event, time] : one.worker->marks()) times[event].insert(time);
  }
  for (const auto& [event, all] : times) {
    std::cout << absl::StrFormat(R"("%s": [%f, %f], )", event, *all.begin(), *all.rbegin());
  }
}

void Simulate(const Endpoint& coordinator, uint32_t count, int devices, absl::Duration staging) {
  std::vector<Connected> fleet(count);
  internal::Command::Prepare prepare;
  std::latch registered(count);
  std::atomic<uint32_t> connected = count;
  const auto serve = [&](uint32_t index) {
    Connected& own = fleet[index];
    own.stream = internal::Fleet::Stub(Dial(coordinator).value()).Join(&own.call);
    own.worker.emplace(index, devices, staging,
                       [&own](const auto& message) { WriteFramed(*own.stream, message); });
    for (internal::Command command; ReadFramed(*own.stream, command); command = {}) {
      own.worker->Handle(command);
      if (command.action_case() == internal::Command::ACTION_NOT_SET) registered.count_down();
      if (index == 0 && command.has_prepare()) prepare = command.prepare();
    }
    CHECK(!own.worker->marks().empty()) << own.stream->Finish().error_message();
    --connected;
  };
  std::cout << "connecting" << '\n' << std::flush;
  std::list<std::jthread> threads;
  for (uint32_t index = 0; index < count; ++index) threads.emplace_back(serve, index);
  registered.wait();
  std::cout << "registered" << '\n' << std::flush;
  // Spread over the interval, as separate machines would be.
  for (absl::Time due = SteadyNow(); connected > 0;) {
    for (Connected& one : fleet) {
      due = std::max(due + absl::Milliseconds(100) / count, SteadyNow() - absl::Milliseconds(10));
      if (due - SteadyNow() > absl::Milliseconds(1)) absl::SleepFor(due - SteadyNow());
      one.worker->Tick();
    }
  }
  threads.clear();
  std::cout << '{';
  PrintMarks(fleet);
  PrintPeers(prepare, fleet);
  std::cout << "}\n" << std::flush;
}

}  // namespace
}  // namespace weightlift

int main(int argc, char** argv) {
  CHECK_EQ(argc, 5) << "usage: workers PORT WORKERS DEVICES STAGING_SECONDS";
  weightlift::Simulate(weightlift::DialingEndpoint(argv[1], {}).value(), std::stoul(argv[2]),
                       std::stoi(argv[3]), absl::Seconds(std::stod(argv[4])));
}
