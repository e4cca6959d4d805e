// Replacing the workers that a load has lost.
#pragma once

#include <map>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "coordinator/load/load.h"
#include "coordinator/membership/admission.h"
#include "coordinator/membership/fleet.h"

namespace weightlift {

// The search for replacement workers for the missing ranks of one load.
class MissingRanks {
 public:
  // Gives each missing rank to a worker that qualifies, or ends the load if a rank has been missing
  // for too long or too often. `reserved` gives what all loads have yet to allocate.
  void Fill(Load& load, const Fleet& fleet, absl::FunctionRef<PoolBytes()> reserved,
            absl::Time now);

 private:
  // When each worker that was refused gets another try.
  std::map<std::string, absl::Time> refused_;
};

}  // namespace weightlift
