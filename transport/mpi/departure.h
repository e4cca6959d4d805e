#pragma once

#include "base/descriptor.h"

namespace weightlift {

// Holds back a rank that has left MPI until the others on its machine have left too.
//
// A PMIx server that loses a rank's connection strikes that rank from every fence under way. If one
// rank went on to another MPI program before a second had hung up, that program's MPI_Init would
// pass its fence alone and then fail. MPI is gone by then, so the ranks meet through locks on the
// server's folder. Where that cannot be locked, nobody is held back.
class MpiFinalizer {
 public:
  // Before the ranks' last barrier.
  MpiFinalizer();
  // After MPI_Finalize. Waits for the others.
  ~MpiFinalizer();
  MpiFinalizer(const MpiFinalizer&) = delete;
  MpiFinalizer& operator=(const MpiFinalizer&) = delete;

 private:
  Descriptor folder_;
};

}  // namespace weightlift
