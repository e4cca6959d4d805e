// What a thread of the GPU's cast kernel does. kernel.cu compiles it for GPUs, and the stand-in
// driver for the host.
#pragma once

#include <cstdint>

#include "loader/cast/cast.h"
#include "loader/cast/element.h"

namespace weightlift {

// The kernel as PTX, which ends in a zero byte, and its name there.
const char* CastKernelPtx();
inline constexpr const char* kCastKernelName = "CastRows";

// The kernel's one parameter. Addresses are the device's, each aligned for what it holds.
struct CastKernelArgs {
  // The source rows, with no gaps between them.
  uint64_t from = 0;
  uint64_t to = 0;
  uint64_t to_pitch = 0;
  // A 64-bit word, which is set to `overflow_value` if a finite value becomes infinite.
  uint64_t overflow = 0;
  uint64_t overflow_value = 0;
  uint32_t row_elements = 0;
  uint32_t rows = 0;
  // Never none().
  Cast cast;
};

// Thread `index` of a one-dimensional grid converts that element, if there is one. `memory` has
// Load<T>(address) and Store<T>(address, value).
template <typename Memory>
constexpr void RunCastThread(const CastKernelArgs& args, uint32_t index, Memory& memory) {
  const uint32_t row = index / args.row_elements;
  const uint32_t column = index % args.row_elements;
  if (row >= args.rows) return;
  WithTypesOf(args.cast, [&]<Float from, Float to>() {
    const auto bits = memory.template Load<FloatBits<from>>(args.from + index * FloatBytes(from));
    uint32_t overflowed = 0;
    memory.Store(args.to + row * args.to_pitch + column * FloatBytes(to),
                 CastElement<from, to>(bits, overflowed));
    // All threads of a launch store the same value, so their order does not matter.
    if (overflowed != 0) memory.Store(args.overflow, args.overflow_value);
  });
}

}  // namespace weightlift
