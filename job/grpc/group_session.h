// Jobs among the processes of a framework's group, with no service to start.
#pragma once

#include <cstdint>
#include <memory>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "job/job.h"

namespace weightlift {

// One rank's side of a channel on which a group runs one job after another, into memory that its
// processes already have. The framework carries only the introductions. Rank 0 leads. A rank that
// cannot go on destroys its session, which ends the job on all others. For one thread at a time.
class GroupSession {
 public:
  // Who this process is in its group, and how the others reach it.
  struct Options {
    uint32_t rank = 0;
    uint32_t ranks = 1;
    // A group of one rank opens no port.
    std::string ip;
    // For all connections between ranks, with throw-away certificates. The same on all ranks.
    bool tls = false;
    // For messages.
    std::string label;
  };

  // From now on rank 0 listens.
  static absl::StatusOr<std::unique_ptr<GroupSession>> Open(Options options);

  virtual ~GroupSession() = default;

  // What the other ranks must be told: rank 0's address, and with TLS each rank's pin, which is no
  // secret. Without TLS, rank 0 gives the session's token in its place.
  virtual std::string introduction() const = 0;

  // Called once, by all ranks at about the same time, with every rank's introduction in order and
  // spaces between. After it, the ranks wait for each other for as long as they stay connected.
  virtual absl::Status Connect(std::string_view introductions, const std::stop_token& stop) = 0;

  // Runs a job that starts from a manifest. It fills in the record's workers, and its boxes from
  // what each rank has `wanted`. All ranks get the report. Nothing is written after the return.
  virtual JobResult Run(Job job, internal::Boxes wanted, Devices devices,
                        const std::stop_token& stop) = 0;

  // On rank 0: from what all ranks have said, by rank, what each is told.
  using Decide =
      absl::FunctionRef<absl::StatusOr<std::vector<std::string>>(std::vector<std::string>)>;

  // A step of all ranks between jobs. Returns what this rank is told. If one `says` an error or has
  // left, or `decide` fails, all that are still there get that error.
  virtual absl::StatusOr<std::string> Consult(const absl::StatusOr<std::string>& says,
                                              Decide decide, const std::stop_token& stop) = 0;

  // After the last step: hangs up, once the others have what they were told.
  virtual void Leave(const std::stop_token& stop) = 0;

  virtual uint32_t rank() const = 0;

  // After a failed Run: whether another rank knows the cause better.
  virtual bool failed_elsewhere() const = 0;
};

}  // namespace weightlift
