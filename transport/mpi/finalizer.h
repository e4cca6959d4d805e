#pragma once

#include "base/descriptor.h"

namespace weightlift {

// A barrier after MPI_Finalize: it holds a rank until the others on its machine have finalized too.
//
// A PMIx server that loses a rank's connection drops that rank from every fence under way. If one
// rank went on to another MPI program before a second had disconnected, that program's MPI_Init
// would pass its fence alone and then fail. MPI is gone by then, so the ranks meet through locks on
// the server's folder. Where that cannot be locked, nobody is held back.
class MpiFinalizer {
 public:
  // Construct it before the ranks' last barrier.
  MpiFinalizer();
  // Destroy it after MPI_Finalize. Waits for the other ranks.
  ~MpiFinalizer();
  MpiFinalizer(const MpiFinalizer&) = delete;
  MpiFinalizer& operator=(const MpiFinalizer&) = delete;

 private:
  Descriptor folder_;
};

}  // namespace weightlift
