#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "job/grpc/group_session.h"
#include "job/update/directory.h"
#include "job/update/snapshots.h"
#include "loader/save/held_tensors.h"

namespace weightlift {

// One rank of a group that publishes versions of its tensors. Subscribers pull them from threads of
// its own, so the group never waits for one. For one thread at a time.
class Publisher {
 public:
  // Where this rank listens, and how many versions it keeps.
  struct Options {
    std::string ip;
    bool tls = true;
    uint32_t keep = 2;
  };

  // A step of all ranks, on a session that is then the publisher's.
  static absl::StatusOr<std::unique_ptr<Publisher>> Open(std::shared_ptr<GroupSession> session,
                                                         const Options& options,
                                                         const std::stop_token& stop);

  // Rank 0's, which is a secret.
  const std::string& address() const { return address_; }

  // A step of all ranks, which gives the new version. A rank that cannot say what it holds passes
  // its error. Rank 0's `config` counts. After an error there is no new version.
  absl::StatusOr<uint64_t> Publish(const absl::StatusOr<std::span<const LiveTensor>>& tensors,
                                   const std::string& config, const std::stop_token& stop);

 private:
  using Words = std::vector<std::string>;

  Publisher(std::shared_ptr<GroupSession> session, uint32_t keep)
      : session_(std::move(session)), snapshots_(keep) {}

  absl::Status Listen(const Options& options);
  absl::StatusOr<uint64_t> TakeSteps(const absl::StatusOr<std::span<const LiveTensor>>& tensors,
                                     const std::string& config, const std::stop_token& stop);
  absl::Status Answer(const internal::UpdateRequest& request, MessageStream& stream);
  // On rank 0: from each rank's HeldTensors to its SnapshotOrder. It fills in `layout`.
  absl::StatusOr<Words> Plan(const Words& held, const std::string& config,
                             std::string& layout) const;

  const std::shared_ptr<GroupSession> session_;
  std::string address_;
  uint64_t version_ = 0;
  bool is_out_of_step_ = false;
  Snapshots snapshots_;
  // On rank 0.
  Words ranks_;
  Directory directory_;

  std::optional<MessageServer> server_;  // Last: its threads use the above.
};

}  // namespace weightlift
