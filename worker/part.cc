// What a part is told, and what it reports.
#include "worker/part.h"

#include <algorithm>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "loader/plan/spec.h"
#include "worker/catalog.h"

namespace weightlift {

using internal::Command;

Part::Part(Context context, uint64_t load, internal::LoadRecord record, absl::Status refusal)
    : host_(context.host),
      catalog_(context.catalog),
      load_(load),
      record_(std::move(record)),
      changed_(std::move(context.changed)),
      residence_(std::make_shared<Residence>(host_, record_, context.patience, changed_)) {
  if (refusal.ok()) {
    try {
      thread_ = std::jthread([this](const std::stop_token& stop) { Run(stop); });
      catalog_.Add(load_, residence_);
      return;
    } catch (const std::system_error& error) {
      refusal = absl::ResourceExhaustedError(absl::StrCat(
          "cannot start a thread: ", error.code().message(), "; raise the limit on processes"));
    }
  }
  error_ = std::move(refusal);
  phase_ = internal::Part::FAILED;
}

Part::~Part() {
  Abandon();
  catalog_.Remove(load_);
}

void Part::Abandon() {
  residence_->Abandon();
  thread_.request_stop();
}

void Part::Handle(std::shared_ptr<const Command> command) {
  {
    const std::scoped_lock lock(mutex_);
    switch (command->action_case()) {
      case Command::kScan:
        answer_wanted_ = answer_wanted_ || phase_ <= internal::Part::SCANNED;
        scan_ = std::move(command);
        break;
      case Command::kPrepare:
        if (phase_ <= internal::Part::SCANNED) prepare_ = std::move(command);
        break;
      case Command::kStage:
        may_stage_ = answer_wanted_ = true;
        break;
      case Command::kCommit:
        if (phase_ != internal::Part::STAGED) break;
        phase_ = internal::Part::COMMITTED;
        residence_->Commit();
        break;
      case Command::kDrop:
        phase_ = internal::Part::DROPPING;
        gone_ = gone_ || !thread_.joinable();
        residence_->Drop();
        break;
      default:
        break;
    }
    if (phase_ < internal::Part::DROPPING) return commanded_.notify_all();
  }
  thread_.request_stop();
}

std::optional<internal::Part> Part::State() const {
  const std::scoped_lock lock(mutex_);
  if (gone_) return std::nullopt;
  const Residence::Usage usage =
      residence_->usage().value_or(Residence::Usage{.device_bytes = footprint_.device_bytes});
  internal::Part state;
  state.set_load(load_);
  state.set_phase(usage.retired ? internal::Part::RETIRED : phase_);
  if (!error_.ok()) *state.mutable_error() = ToError(error_);
  state.set_done_bytes(progress_.bytes);
  state.set_steps(progress_.steps);
  state.mutable_device_bytes()->Assign(usage.device_bytes.begin(), usage.device_bytes.end());
  state.set_clients(usage.clients);
  state.set_dirty(usage.dirty);
  state.set_emptied(usage.emptied);
  return state;
}

Footprint Part::Promised() const {
  const std::scoped_lock lock(mutex_);
  if (std::optional<Residence::Usage> usage = residence_->usage())
    return std::move(usage->promised);
  if (phase_ != internal::Part::READING || footprint_.storage_bytes == 0) return {};
  const double done =
      static_cast<double>(progress_.bytes) / static_cast<double>(footprint_.storage_bytes);
  const auto untouched = [&](uint64_t bytes) {
    return static_cast<uint64_t>(static_cast<double>(bytes) * std::max(0.0, 1 - done));
  };
  Footprint promised{.staging_bytes = untouched(footprint_.staging_bytes)};
  // Any other memory is all taken as it is allocated.
  if (host_.devices.front()->info().kind == DeviceKind::kCpu &&
      host_.sharing == Sharing::kPrivate) {
    for (const uint64_t bytes : footprint_.device_bytes) {
      promised.device_bytes.push_back(untouched(bytes));
    }
  }
  return promised;
}

std::vector<internal::WorkerMessage> Part::TakeAnswers() {
  const std::scoped_lock lock(mutex_);
  if (!answer_wanted_ || !answer_.has_value()) return {};
  answer_wanted_ = false;
  return {*answer_};
}

}  // namespace weightlift
