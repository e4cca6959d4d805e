// Saves the live tensors of a group as a checkpoint.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "job/grpc/group_session.h"
#include "job/save/save_leader.h"
#include "loader/live/live_storage.h"
#include "loader/save/held_tensors.h"
#include "loader/save/window_writer.h"

namespace weightlift {

// One rank's side of a save, on a session that it then closes. All ranks get the same result. For
// one thread at a time.
class SaveJob {
 public:
  // `host_memory` is a device for the jobs. `gpus` are those that the tensors' views name.
  SaveJob(std::shared_ptr<GroupSession> session, SaveOptions options,
          std::shared_ptr<Device> host_memory, Devices gpus);

  // Makes every check that can be made before writing. With `snapshot` it copies the tensors to
  // host memory. Otherwise they must stay as they are until Finish returns.
  absl::Status Begin(std::span<const LiveTensor> tensors, bool snapshot,
                     const std::stop_token& stop);
  // After a Begin that was OK: writes and commits.
  absl::StatusOr<internal::SaveReport> Finish(const std::stop_token& stop);

 private:
  using Step = absl::StatusOr<SaveLeader::Words> (SaveLeader::*)(const SaveLeader::Words&);

  absl::Status OpenFolder();
  absl::StatusOr<std::string> Describe(std::span<const LiveTensor> tensors);
  absl::Status Plan(std::span<const LiveTensor> tensors, const std::stop_token& stop);
  absl::StatusOr<internal::SaveReport> WriteAndCommit(const std::stop_token& stop);
  absl::Status Fill(int round, std::byte* window, const std::stop_token& stop);
  absl::StatusOr<std::string> Consult(const absl::StatusOr<std::string>& says, Step step,
                                      const std::stop_token& stop);
  // An error of any rank's, if there is one.
  absl::Status Agree(const absl::Status& own, const std::stop_token& stop);
  void End(bool failed, const std::stop_token& stop);

  const std::shared_ptr<GroupSession> session_;
  const SaveOptions options_;
  const std::shared_ptr<Device> host_memory_;
  const Devices gpus_;
  std::shared_ptr<LiveStorage> live_;
  std::unique_ptr<Storage> storage_;
  std::unique_ptr<WritableFolder> folder_;
  std::optional<SaveLeader> leader_;
  internal::SavePart part_;
  std::optional<WindowWriter> writer_;
  absl::Status snapshot_;
};

}  // namespace weightlift
