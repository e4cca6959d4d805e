#pragma once

#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "weightlift/v1/attach.pb.h"
#include "worker/resident/resident_model.h"

namespace weightlift {

// The index of a worker's resident models, which finds the one that an attach request means.
// Thread-safe, and may outlive the worker.
class Catalog {
 public:
  explicit Catalog(const Host& host);

  // The UUIDs of the worker's GPUs, in order. Empty for host memory.
  const std::vector<std::string>& uuids() const { return uuids_; }

  void Add(uint64_t load, std::shared_ptr<ResidentModel> resident_model);
  void Remove(uint64_t load);
  // For attaches that wait for a later version.
  void NoteCommit();
  // Null if that load is not here.
  std::shared_ptr<ResidentModel> Find(uint64_t load) const;

  // The errors are those of attach.proto. It may wait: see ResidentModel::Attach.
  absl::StatusOr<Grant> Attach(const v1::AttachRequest& request, const Peer& peer,
                               const std::stop_token& stop) const;

  // Locks those of these loads that are here, or none: see ResidentModel::LockExclusive.
  absl::StatusOr<std::vector<Hold>> LockExclusive(const std::vector<uint64_t>& loads,
                                                  const std::stop_token& stop) const;

 private:
  using ResidentModels = std::vector<std::shared_ptr<ResidentModel>>;

  absl::StatusOr<uint32_t> DeviceOf(const v1::AttachRequest& request) const;
  absl::Status AwaitLater(const v1::AttachRequest& request, const std::stop_token& stop) const;
  // Oldest first.
  ResidentModels Named(const std::string& name) const;
  absl::Status NotHere(const v1::AttachRequest& request) const;

  const size_t devices_;
  const Sharing sharing_;
  std::vector<std::string> uuids_;

  mutable std::mutex mutex_;
  mutable std::condition_variable_any committed_;
  std::map<uint64_t, std::shared_ptr<ResidentModel>> resident_models_;
};

}  // namespace weightlift
