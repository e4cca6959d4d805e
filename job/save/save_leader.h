#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/clock.h"
#include "loader/save/save_plan.h"
#include "loader/save/transaction.h"

namespace weightlift {

// What a save is asked for. Each rank's own path counts, and of the rest rank 0's.
struct SaveOptions {
  std::string path;
  uint64_t max_file_bytes = 0;
  uint64_t staging_bytes = 0;
  // As in v1::LoadSpec.
  std::string dtype;
  bool allow_overflow = false;
  bool overwrite = false;
  // For the files' metadata: "pt" or "flax".
  std::string format;
  // As in Transaction.
  std::map<std::string, std::string> companions;
};

// Rank 0's decisions in a save, one for each of its steps. Each takes what the ranks have said, and
// gives what each is told. Unless it has committed, its destruction removes what was written.
class SaveLeader {
 public:
  using Words = std::vector<std::string>;

  // The storage and the folder outlive it.
  SaveLeader(SaveOptions options, Storage& storage, WritableFolder& folder);
  SaveLeader(const SaveLeader&) = delete;
  SaveLeader& operator=(const SaveLeader&) = delete;
  ~SaveLeader() { transaction_.Abort(); }

  // From each rank's HeldTensors to the name of a file that shows who sees the folder.
  absl::StatusOr<Words> Begin(const Words& held);
  // From whether each rank sees it, as a word that is not empty, to its SavePart.
  absl::StatusOr<Words> Assign(const Words& sees);
  // From each rank's WindowWriter::written to the SaveReport.
  absl::StatusOr<Words> Commit(const Words& written);

  // After Assign.
  const std::shared_ptr<const Manifest>& ManifestOf(int round) const {
    return plan_.manifests[round];
  }

 private:
  const SaveOptions options_;
  const absl::Time began_ = SteadyNow();
  const std::string id_;
  Transaction transaction_;
  std::vector<SavePlan::Rank> ranks_;
  SavePlan plan_;
};

}  // namespace weightlift
