#include "coordinator/simulation/model_sender.h"

#include <algorithm>
#include <cmath>

namespace weightlift {
namespace {

constexpr double kTurnSeconds = 0.1;

uint64_t EndOf(const internal::Task& task) { return *task.blocks().runs().rbegin(); }

bool Lists(const internal::Orders& orders, uint64_t id) {
  return std::ranges::find(orders.tasks(), id, &internal::Task::id) != orders.tasks().end();
}

}  // namespace

ModelSender::ModelSender(ModelWorld& world, const ModelRoutes& routes, uint64_t load,
                         const internal::Topology& topology, std::optional<uint32_t> host)
    : world_(&world),
      routes_(&routes),
      load_(load),
      host_(host),
      router_(std::make_shared<RelayRouter>(
          std::vector(topology.machines().begin(), topology.machines().end()), host)) {}

void ModelSender::Relay(const ModelChunk& chunk) {
  ++relays_taken_;
  relays_.push_back({.chunk = chunk});
}

void ModelSender::Handle(const internal::Command& command) {
  if (command.peers().version() > peers_.version()) {
    peers_ = command.peers();
    router_->Follow(peers_);
  }
  if (!command.has_orders() || command.orders().version() < orders_.version()) return;
  for (const internal::Task& task : command.orders().tasks()) {
    const bool is_new = started_.try_emplace(task.id()).second;
    world_->Require(is_new || Lists(orders_, task.id()), "a task came back");
    if (is_new && task.has_only_for()) ++world_->counts["repair"];
  }
  if (command.orders().withdrawn_before() > orders_.withdrawn_before()) {
    relays_.clear();
    ++world_->counts["read locally"];
  }
  orders_ = command.orders();
  router_->SetOrigin({orders_.sender(), orders_.machine(), orders_.copies()});
}

uint64_t ModelSender::NextOf(const internal::Task& task) const {
  const uint64_t started = started_.at(task.id());
  for (int i = 0; i < task.blocks().runs_size(); i += 2) {
    if (started < task.blocks().runs(i + 1)) return std::max(started, task.blocks().runs(i));
  }
  return EndOf(task);
}

std::vector<Hop> ModelSender::HopsOf(const internal::Task& task, const ModelChunk& chunk) {
  const std::vector<uint32_t>& takers = routes_->wanted_by.at(chunk.source_id).at(chunk.block);
  const std::optional<uint32_t> direct = task.has_only_for() ? task.only_for() : host_;
  std::vector<Hop> hops;
  if (direct.has_value() && std::ranges::binary_search(takers, *direct)) hops.push_back({*direct});
  if (task.has_only_for() || takers.empty()) return hops;
  std::ranges::copy(router_->FromOrigin(takers), std::back_inserter(hops));
  return hops;
}

size_t ModelSender::Deliver(const std::string& worker, std::deque<Read>& queue) {
  const size_t before = queue.size();
  for (; !queue.empty(); queue.pop_front()) {
    auto& [task, chunk, hops] = queue.front();
    if (task != 0 && !Lists(orders_, task)) continue;
    if (!hops.has_value()) {
      hops =
          router_->FromRelay(routes_->wanted_by.at(chunk.source_id).at(chunk.block), chunk.branch);
      ++world_->counts["relayed"];
    }
    std::erase_if(*hops, [&](const Hop& hop) {
      const std::string& address = peers_.addresses(static_cast<int>(hop.host));
      const bool is_own = hop.host == host_;
      if (address.empty()) return true;
      if ((link_credit_ < 1 && !is_own) ||
          !world_->send(worker, address, {chunk.load, chunk.source_id, chunk.block, hop.branch})) {
        return false;
      }
      link_credit_ -= is_own ? 0 : 1;
      sent_ += is_own ? 0 : 1;
      return true;
    });
    if (!hops->empty()) break;
  }
  return before - queue.size();
}

bool ModelSender::Work(const std::string& worker, Pace pace,
                       absl::FunctionRef<void(const ModelChunk&)> read) {
  if (peers_.version() == 0) return false;
  if (std::ranges::count(peers_.slow_relays(), host_) > 0 && !std::exchange(relays_, {}).empty()) {
    ++world_->counts["slow relay"];
  }
  link_credit_ = std::fmod(link_credit_, 1) + pace.messages;
  reads_are_back_ = !pace.hung;
  const bool delivered =
      Deliver(worker, relays_) + (reads_are_back_ ? Deliver(worker, reads_) : 0) > 0;
  if (link_credit_ < 1) rates_.set_sending_seconds(rates_.sending_seconds() + kTurnSeconds);
  if (!reads_.empty()) return delivered;
  credit_ = std::fmod(credit_, 1) + pace.blocks;
  for (const internal::Task& task : orders_.tasks()) {
    for (uint64_t block = NextOf(task); block < EndOf(task) && credit_ >= 1; block = NextOf(task)) {
      started_[task.id()] = block + 1;
      const ModelChunk chunk{load_, task.blocks().source_id(), block};
      std::vector<Hop> hops = HopsOf(task, chunk);
      if (hops.empty()) continue;
      --credit_;
      read(chunk);
      rates_.set_read_bytes(rates_.read_bytes() + routes_->block_bytes);
      rates_.set_read_seconds(rates_.read_seconds() + kTurnSeconds / pace.blocks);
      reads_.push_back({task.id(), chunk, std::move(hops)});
      reads_are_back_ = false;
    }
  }
  return delivered;
}

void ModelSender::Report(internal::ExchangeState& state) const {
  state.set_orders_version(orders_.version());
  state.set_peers_version(peers_.version());
  state.set_reads(reads_are_back_ ? 0 : reads_.size());
  state.mutable_counts()->set_sent_bytes(sent_);
  state.set_relays_taken(relays_taken_);
  state.set_relays_ended(relays_taken_ - relays_.size());
  *state.mutable_rates() = rates_;
  state.mutable_rates()->set_delivered_bytes(sent_ * routes_->block_bytes);
  state.mutable_rates()->set_bytes_in_flight(routes_->block_bytes);
  for (const internal::Task& task : orders_.tasks()) {
    internal::ExchangeState::TaskState& progress = *state.add_tasks();
    progress.set_id(task.id());
    progress.set_started(NextOf(task));
    const auto read = std::ranges::find(reads_, task.id(), &Read::task);
    progress.set_done(read == reads_.end() ? progress.started()
                                           : std::min(read->chunk.block, progress.started()));
  }
}

}  // namespace weightlift
