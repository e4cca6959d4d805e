// The tables of `weightlift status`.
#pragma once

#include <cstdint>

#include "weightlift/v1/coordinator.pb.h"

namespace weightlift {

// Over all of a model's hosts.
struct Holdings {
  uint64_t bytes = 0;
  uint64_t clients = 0;
  bool dirty = false;
};

Holdings HoldingsOf(const v1::Model& model);

void PrintStatus(const v1::ListResponse& list);

}  // namespace weightlift
