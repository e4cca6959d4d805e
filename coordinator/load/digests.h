#pragma once

#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "loader/plan/plan.h"
#include "weightlift/v1/report.pb.h"

namespace weightlift {

// The digests of a job's shards. They are kept as bare hashes and described on demand, since a
// large job has many millions.
class Digests {
 public:
  explicit Digests(Plan plan);

  // `hashes` is as in WorkerMessage.Staged.
  absl::Status Set(uint32_t host, const std::string& hashes);

  // A position among the shards.
  struct Cursor {
    uint32_t device = 0;
    uint32_t target = 0;
  };

  // Visits the shards by device, then by tensor, from `next` on, until `visit` returns false. All
  // hosts must have been set.
  void ForEach(absl::FunctionRef<bool(const v1::ShardReport&)> visit, Cursor& next) const;

 private:
  Plan plan_;
  std::vector<std::string> hashes_;  // By global device.
};

}  // namespace weightlift
