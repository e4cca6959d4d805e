#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "weightlift/internal/control.pb.h"
#include "worker/resident/resident_model.h"

namespace weightlift {

// A worker's transfer of its resident weights to another load's exchange. It has a thread of its
// own, and none of its calls waits. Thread-safe.
class PeerTransfer {
 public:
  // `command` is a SendResident. `resident_model` is of the load that it names, or null if that is
  // not here. `changed` is called from any thread when there is something new to report.
  PeerTransfer(const Host& host, std::shared_ptr<ResidentModel> resident_model,
               std::shared_ptr<const internal::Command> command, std::function<void()> changed);
  ~PeerTransfer();

  void Handle(const internal::Command& command);

  // Of the receiving load.
  size_t hosts() const { return command_->send_resident().record().workers_size(); }

  // Nothing once it has been dropped and has freed everything.
  std::optional<internal::PeerTransferState> State() const;

  // A timeline of what it has done so far.
  v1::Timeline Trace() const;

 private:
  void Run(const std::stop_token& stop);
  absl::Status Open();

  const Host& host_;
  const std::shared_ptr<ResidentModel> resident_model_;
  const std::shared_ptr<const internal::Command> command_;
  const std::function<void()> changed_;
  Progress progress_;
  std::unique_ptr<const Plan> plan_;  // Of the receiving load. Only for `thread_`.

  mutable std::mutex mutex_;
  std::condition_variable_any dropped_;
  std::unique_ptr<Exchange> exchange_;
  absl::Status error_;
  bool gone_ = false;

  std::jthread thread_;  // Last: it uses all of the above.
};

}  // namespace weightlift
