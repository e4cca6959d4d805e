// Finds workers for the vacant seats of a load.
#pragma once

#include <map>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "coordinator/load/load.h"
#include "coordinator/membership/admission.h"
#include "coordinator/membership/fleet.h"

namespace weightlift {

class MissingRanks {
 public:
  // Seats whoever qualifies, or ends the load if a seat has been vacant for too long or too often.
  // `reserved` gives what all loads have yet to allocate.
  void Fill(Load& load, const Fleet& fleet, absl::FunctionRef<PoolBytes()> reserved,
            absl::Time now);

 private:
  // When each worker that was refused gets another try.
  std::map<std::string, absl::Time> refused_;
};

}  // namespace weightlift
