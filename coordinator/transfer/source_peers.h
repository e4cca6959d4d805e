// Which resident load, if any, a new one takes its bytes from.
#pragma once

#include <memory>
#include <optional>
#include <span>

#include "coordinator/membership/fleet.h"
#include "loader/plan/plan.h"
#include "loader/plan/source_map.h"

namespace weightlift {

// The resident load whose workers are to be source peers, and how many bytes they have to give.
struct SourcePeerChoice {
  // Both are empty if no resident weights can be used.
  internal::ResidentSourceSpec resident_source;
  std::optional<Resident> resident;
  uint64_t peer_bytes = 0;
};

// Of the `committed` loads with this fingerprint, the first that leaves least to storage. `plan` is
// of `manifest`.
SourcePeerChoice ChooseSourcePeers(const Plan& plan,
                                   const std::shared_ptr<const Manifest>& manifest,
                                   const std::string& fingerprint,
                                   std::span<const internal::LoadRecord* const> committed,
                                   const Fleet& fleet);

}  // namespace weightlift
