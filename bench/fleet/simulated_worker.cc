#include "bench/fleet/simulated_worker.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/units.h"
#include "loader/checkpoint/manifest_wire.h"
#include "loader/checkpoint/scan.h"
#include "loader/plan/record.h"
#include "loader/request/request.h"
#include "loader/storage/registry.h"

namespace weightlift {
namespace {

using internal::Command;
using internal::LoadTaskState;

constexpr uint64_t kGpuBytes = 140 * kGiB;
constexpr size_t kPeerAddressBytes = 200;
constexpr int kRecipientsReported = 8;

// The scanning worker's view of storage, which all workers report as theirs.
internal::StorageView& SharedView() {
  static auto* const view = new internal::StorageView;
  return *view;
}

void ScanInto(const v1::LoadSpec& spec, internal::WorkerMessage::Scanned& scanned) {
  const std::unique_ptr<Storage> storage = NewAnyStorage();
  const Scan scan = ScanCheckpoint(*storage, spec.checkpoint(), {}).value();
  scanned.set_manifest(EncodeManifest(scan.manifest));
  *scanned.mutable_family_rules() = FamilyRulesFor(*storage, scan, spec).value();
  SharedView().set_shared(true);
  for (uint32_t file = 0; file < scan.manifest.files().size(); ++file) {
    SharedView().add_proven_files(file);
  }
}

}  // namespace

SimulatedWorker::SimulatedWorker(uint32_t index, int devices, Send send) : send_(std::move(send)) {
  const auto add_pool = [&](const std::string& key, uint64_t bytes) {
    internal::Pool& pool = *state_.add_pools();
    pool.set_key(key);
    pool.set_description("the memory of a simulated worker");
    pool.set_free_bytes(bytes);
    return key;
  };
  state_.set_id(IdOf(index));
  state_.set_label(absl::StrFormat("worker node%d on node%d", index, index));
  state_.set_machine(absl::StrFormat("%036d", index));
  state_.set_incarnation(1);
  state_.set_host_index(index);
  state_.set_peer_address(std::string(kPeerAddressBytes, 'a'));
  state_.add_staging_pools(add_pool(absl::StrFormat("%036d/memory", index), kGpuBytes));
  for (int number = 0; number < devices; ++number) {
    internal::Device& device = *state_.add_devices();
    device.set_cuda(true);
    device.set_name(absl::StrFormat("cuda:%d", number));
    device.set_model("simulated GPU");
    device.set_uuid(absl::StrFormat("GPU-%034d-%d", index, number));
    device.add_pools(add_pool(std::string(device.uuid()), kGpuBytes));
  }
  SendState();
}

void SimulatedWorker::Handle(const Command& command, absl::Time now) {
  const std::scoped_lock lock(mutex_);
  now_ = now;
  if (command.action_case() == Command::ACTION_NOT_SET) return Mark("registered");
  Mark(Command::descriptor()->FindFieldByNumber(command.action_case())->name());
  LoadTaskState& load_task =
      state_.load_tasks().empty() ? *state_.add_load_tasks() : *state_.mutable_load_tasks(0);
  load_task.set_load(command.load());
  internal::WorkerMessage answer;
  if (command.has_scan() && load_task.phase() < LoadTaskState::SCANNED) {
    load_task.set_phase(LoadTaskState::SCANNING);
    SendState();
    ScanInto(command.scan().record().request().spec(), *answer.mutable_scanned());
    answer.mutable_scanned()->set_load(load_task.load());
    load_task.set_phase(LoadTaskState::SCANNED);
    Mark("scanned");
  } else if (command.has_prepare() && load_task.phase() < LoadTaskState::PREPARED) {
    hosts_ = command.prepare().record().workers_size();
    answer.mutable_prepared()->set_load(load_task.load());
    *answer.mutable_prepared()->mutable_view() = SharedView();
    load_task.set_phase(LoadTaskState::PREPARED);
  } else if (command.has_stage() && load_task.phase() < LoadTaskState::READING) {
    load_task.set_phase(LoadTaskState::READING);
    load_task.mutable_device_bytes()->Resize(state_.devices_size(), kGiB);
    if (!command.stage().exchange()) began_ = now;
    for (int host = 0; command.stage().exchange() && host < kRecipientsReported; ++host) {
      load_task.mutable_exchange()->mutable_stage_times()->add_recipients()->set_waited_seconds(
          1e-3);
    }
  } else if (command.has_peers()) {
    load_task.mutable_exchange()->set_peers_version(command.peers().version());
    began_ = std::min(began_, now);
  } else if (command.has_orders()) {
    Follow(command.orders());
  } else if (command.has_commit()) {
    load_task.set_phase(LoadTaskState::COMMITTED);
    load_task.clear_exchange();
  }
  SendState();
  if (answer.body_case() != internal::WorkerMessage::BODY_NOT_SET) send_(answer);
}

void SimulatedWorker::Follow(const internal::Orders& orders) {
  if (orders_.version() == 0) {
    first_orders_ = orders;
    for (const internal::Task& task : orders.tasks()) {
      const auto& runs = task.blocks().runs();
      for (int i = 0; i < runs.size(); i += 2) blocks_given_ += runs[i + 1] - runs[i];
    }
  }
  orders_ = orders;
}

bool SimulatedWorker::ReadNext(MayRead may_read) {
  const std::scoped_lock lock(mutex_);
  return Read(may_read);
}

bool SimulatedWorker::Read(MayRead may_read) {
  for (const internal::Task& task : orders_.tasks()) {
    uint64_t& next = next_blocks_[task.id()];
    const auto& runs = task.blocks().runs();
    const auto after = std::ranges::upper_bound(runs, next);
    if (after == runs.end()) continue;
    if ((after - runs.begin()) % 2 == 0) next = *after;  // It was between two runs.
    if (!may_read(task, next)) return false;
    ++next;
    ++blocks_done_;
    return true;
  }
  return false;
}

void SimulatedWorker::Tick(absl::Time now, bool full) {
  const std::scoped_lock lock(mutex_);
  Report(now, full);
}

void SimulatedWorker::Tick(absl::Time now, absl::Duration staging) {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock.owns_lock()) return;
  const double share = std::max(0.0, absl::FDivDuration(now - began_, staging));
  const auto due = static_cast<uint64_t>(share * static_cast<double>(blocks_given_));
  while (Read(
      [&](const internal::Task& /*task*/, uint64_t /*block*/) { return blocks_done_ < due; })) {
  }
  Report(now, share >= 1);
}

void SimulatedWorker::Report(absl::Time now, bool full) {
  now_ = now;
  const LoadTaskState::Phase phase =
      state_.load_tasks().empty() ? LoadTaskState::COMMITTED : state_.load_tasks(0).phase();
  const bool busy =
      phase < LoadTaskState::STAGED || (phase == LoadTaskState::STAGED && orders_.version() > 0);
  const bool done = phase == LoadTaskState::READING && full;
  if (done) state_.mutable_load_tasks(0)->set_phase(LoadTaskState::STAGED);
  // As in Worker::Collect.
  const absl::Duration interval =
      busy ? ReportInterval(hosts_) - absl::Milliseconds(50) : absl::Seconds(1);
  if (done || now - said_ >= interval) SendState();
  if (!done) return;
  internal::WorkerMessage answer;
  answer.mutable_staged()->set_load(state_.load_tasks(0).load());
  send_(answer);
  Mark("staged");
}

void SimulatedWorker::Mark(std::string_view event) {
  const std::chrono::duration<double> now = std::chrono::steady_clock::now().time_since_epoch();
  marks_.emplace(event, now.count());
}

void SimulatedWorker::SendState() {
  for (LoadTaskState& load_task : *state_.mutable_load_tasks()) {
    load_task.set_steps(load_task.steps() + (load_task.phase() == LoadTaskState::READING ? 1 : 0));
    load_task.set_done_bytes(load_task.steps());
    if (!load_task.has_exchange()) continue;
    internal::ExchangeState& exchange = *load_task.mutable_exchange();
    exchange.set_orders_version(orders_.version());
    exchange.set_survey(orders_.survey());
    exchange.clear_tasks();
    for (const internal::Task& task : orders_.tasks()) {
      internal::ExchangeState::TaskState& progress = *exchange.add_tasks();
      progress.set_id(task.id());
      progress.set_started(next_blocks_[task.id()]);
      progress.set_done(progress.started());
    }
  }
  state_.set_sequence(state_.sequence() + 1);
  said_ = now_;
  send_(message_);
}

}  // namespace weightlift
