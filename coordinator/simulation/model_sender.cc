#include "coordinator/simulation/model_sender.h"

#include <algorithm>
#include <cmath>

namespace weightlift {
namespace {

uint64_t EndOf(const internal::Task& task) { return *task.blocks().runs().rbegin(); }

bool Lists(const internal::Orders& orders, uint64_t id) {
  return std::ranges::find(orders.tasks(), id, &internal::Task::id) != orders.tasks().end();
}

}  // namespace

void ModelSender::Handle(const internal::Command& command) {
  if (command.peers().version() > peers_.version()) peers_ = command.peers();
  if (!command.has_orders() || command.orders().version() < orders_.version()) return;
  for (const internal::Task& task : command.orders().tasks()) {
    const bool is_new = started_.try_emplace(task.id()).second;
    world_->Require(is_new || Lists(orders_, task.id()), "a task came back");
    if (is_new && task.has_only_for()) ++world_->counts["repair"];
  }
  orders_ = command.orders();
}

uint64_t ModelSender::NextOf(const internal::Task& task) const {
  const uint64_t started = started_.at(task.id());
  for (int i = 0; i < task.blocks().runs_size(); i += 2) {
    if (started < task.blocks().runs(i + 1)) return std::max(started, task.blocks().runs(i));
  }
  return EndOf(task);
}

bool ModelSender::Deliver(const std::string& worker) {
  const size_t before = reads_.size();
  for (; !reads_.empty(); reads_.pop_front()) {
    Read& read = reads_.front();
    if (!Lists(orders_, read.task)) continue;
    std::erase_if(read.hosts, [&](uint32_t host) {
      const std::string& address = peers_.addresses(static_cast<int>(host));
      if (address.empty()) return true;
      if (!world_->send(worker, address, read.chunk)) return false;
      ++sent_;
      return true;
    });
    if (!read.hosts.empty()) break;
  }
  return reads_.size() < before;
}

bool ModelSender::Work(const std::string& worker, Pace pace,
                       absl::FunctionRef<void(const ModelChunk&)> read) {
  if (peers_.version() == 0) return false;
  reads_are_back_ = !pace.hung;
  const bool delivered = reads_are_back_ && Deliver(worker);
  if (!reads_.empty()) return delivered;
  credit_ = std::fmod(credit_, 1) + pace.blocks;
  for (const internal::Task& task : orders_.tasks()) {
    for (uint64_t block = NextOf(task); block < EndOf(task) && credit_ >= 1; block = NextOf(task)) {
      started_[task.id()] = block + 1;
      const ModelChunk chunk{load_, task.blocks().source_id(), block};
      std::vector<uint32_t> hosts = routes_->wanted_by.at(chunk.source_id).at(block);
      std::erase_if(hosts,
                    [&](uint32_t host) { return task.has_only_for() && host != task.only_for(); });
      if (hosts.empty()) continue;
      --credit_;
      read(chunk);
      reads_.push_back({task.id(), chunk, std::move(hosts)});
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
