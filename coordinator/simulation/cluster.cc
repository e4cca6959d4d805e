#include "coordinator/simulation/cluster.h"

#include <utility>

#include "absl/strings/str_cat.h"

namespace weightlift {

SimulatedCluster::SimulatedCluster(uint64_t seed, int workers, uint64_t capacity) : random_(seed) {
  world.send = std::bind_front(&SimulatedCluster::Carry, this);
  RestartCoordinator();
  for (int i = 0; i < workers; ++i) {
    hosts_.push_back({ModelWorker(world, absl::StrCat("w", i), random_(), {.capacity = capacity})});
    Connect(i);
  }
}

void SimulatedCluster::Post(int host, const std::function<void()>& deliver) {
  if (!hosts_[host].connected) return;
  if (Chance(network_faults.loss)) return void(++world.counts["lost"]);
  const int copies = Chance(network_faults.duplication) ? 2 : 1;
  world.counts["duplicated"] += copies - 1;
  for (int copy = 0; copy < copies; ++copy) {
    in_flight_.emplace(now_ + network_faults.longest_delay * Below(100) / 100,
                       [this, host, deliver, connection = hosts_[host].connection] {
                         if (hosts_[host].connection == connection) deliver();
                       });
  }
}

bool SimulatedCluster::Carry(const std::string& from, const std::string& address,
                             const ModelChunk& chunk) {
  Host& host = hosts_[std::stoi(address.substr(1))];
  if (host.worker.address() != address) return true;
  if (host.paused) return false;
  if (host.worker.id() == from || !(host.cut_off || Chance(network_faults.block_loss))) {
    return host.worker.Accept(chunk);
  }
  ++world.counts["block lost"];
  return true;
}

void SimulatedCluster::Tick() {
  now_ += kTick;
  while (!in_flight_.empty() && in_flight_.begin()->first <= now_) {
    in_flight_.extract(in_flight_.begin()).mapped()();
  }
  for (int i = 0; std::cmp_less(i, hosts_.size()); ++i) {
    Host& host = hosts_[i];
    if (host.paused) continue;
    if (!host.stuck && Chance(diligence)) host.worker.Work();
    std::vector<internal::WorkerMessage> messages = host.worker.TakeAnswers();
    if (now_ >= host.next_state || !messages.empty()) {
      messages.push_back(host.worker.State());
      host.next_state = now_ + (host.worker.IsExchanging() ? 1 : 3) * kTick;
    }
    for (internal::WorkerMessage& message : messages) {
      Post(i, [this, i, shared = std::make_shared<internal::WorkerMessage>(std::move(message))] {
        coordinator_->Receive(hosts_[i].worker.id(), *shared, now_);
      });
    }
  }
  for (const Outgoing& out : coordinator_->Advance(now_)) {
    const int i = std::stoi(out.worker.substr(1));
    Post(i, [this, i, command = out.command] {
      if (hosts_[i].paused) return;
      internal::Command arrived = *command;
      if (on_command != nullptr && !on_command(hosts_[i].worker, arrived)) return;
      hosts_[i].worker.Handle(arrived);
      hosts_[i].next_state = now_;
    });
  }
}

void SimulatedCluster::Run(absl::Duration duration) {
  for (const absl::Time end = now_ + duration; now_ < end;) Tick();
}

void SimulatedCluster::Connect(int host) {
  if (std::exchange(hosts_[host].connected, true)) return;
  coordinator_->Receive(hosts_[host].worker.id(), hosts_[host].worker.FirstState(), now_);
}

void SimulatedCluster::Disconnect(int host) {
  hosts_[host].connected = false;
  ++hosts_[host].connection;
  coordinator_->Disconnect(hosts_[host].worker.id(), now_);
}

void SimulatedCluster::RestartWorker(int host) {
  Disconnect(host);
  ModelWorker& worker = hosts_[host].worker;
  worker = ModelWorker(world, worker.id(), random_(), worker.machine);
}

void SimulatedCluster::RestartCoordinator() {
  for (int i = 0; std::cmp_less(i, hosts_.size()); ++i) Disconnect(i);
  coordinator_ = std::make_unique<Coordinator>(kTimeouts, random_() / 2);
}

}  // namespace weightlift
