// Many simulated workers in one process, each on a connection of its own.
//
// Usage: workers PORT WORKERS DEVICES STAGING_SECONDS
//
// Prints a line before they connect and one once all have. When the coordinator has gone, prints as
// JSON when the first and the last worker saw each event, and the most peers that any had in the
// exchange.
#include <algorithm>
#include <atomic>
#include <deque>
#include <iostream>
#include <latch>
#include <list>
#include <numeric>
#include <optional>
#include <set>
#include <thread>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/str_format.h"
#include "base/clock.h"
#include "bench/fleet/simulated_worker.h"
#include "loader/checkpoint/manifest_wire.h"
#include "loader/plan/chunks.h"
#include "loader/plan/record.h"
#include "loader/plan/relays.h"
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
// Of a sender's chunks for the same takers, it routes a few.
void PrintPeers(const internal::Command::Prepare& prepare, const std::vector<Connected>& fleet) {
  const auto manifest =
      std::make_shared<const Manifest>(DecodeManifest(prepare.manifest()).value());
  const Plan plan = PlanOfRecord(manifest, prepare.record()).value();
  const ExchangePlan exchange(plan);
  const Wants wants(exchange, kStorageSource, exchange.AllDevices(), Wants::Detail::kHosts);
  std::vector<uint32_t> machines(fleet.size());
  std::iota(machines.begin(), machines.end(), 0);
  internal::Peers peers;
  while (std::cmp_less(peers.addresses_size(), fleet.size())) peers.add_addresses("present");
  std::deque<RelayRouter> routers;
  for (const uint32_t host : machines) routers.emplace_back(machines, host).Follow(peers);
  std::vector linked(fleet.size(), std::vector<bool>(fleet.size()));
  const std::function<void(uint32_t, const std::vector<Hop>&, const std::vector<uint32_t>&)>
      follow =
          [&](uint32_t from, const std::vector<Hop>& hops, const std::vector<uint32_t>& takers) {
            for (const auto& [to, branch] : hops) {
              linked[from][to] = true;
              if (branch.size > 0) follow(to, routers[to].FromRelay(takers, branch), takers);
            }
          };
  for (const uint32_t sender : machines) {
    const internal::Orders& orders = fleet[sender].worker->first_orders();
    routers[sender].SetOrigin({sender, orders.machine(), orders.copies()});
    std::map<std::vector<uint32_t>, int> routed;
    for (const internal::Task& task : orders.tasks()) {
      const auto& runs = task.blocks().runs();
      for (int i = 0; i < runs.size() && !task.has_only_for(); i += 2) {
        for (uint64_t block = runs[i]; block < runs[i + 1]; ++block) {
          const std::vector<BlockCopy> block_copies = wants.In(block);
          for (const auto& [chunk, takers] : SplitIntoChunks(block_copies)) {
            if (++routed[takers] <= 4) follow(sender, routers[sender].FromOrigin(takers), takers);
          }
        }
      }
    }
  }
  ptrdiff_t recipients = 0;
  ptrdiff_t senders = 0;
  for (const uint32_t host : machines) {
    recipients = std::max(recipients, std::ranges::count(linked[host], true));
    senders = std::max(senders,
                       std::ranges::count_if(linked, [&](const auto& row) { return row[host]; }));
  }
  std::cout << absl::StrFormat(R"("recipients": %d, "senders": %d)", recipients, senders);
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
    own.worker.emplace(index, devices,
                       [&own](const auto& message) { WriteFramed(*own.stream, message); });
    for (internal::Command command; ReadFramed(*own.stream, command); command = {}) {
      own.worker->Handle(command, SteadyNow());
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
      one.worker->Tick(SteadyNow(), staging);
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
