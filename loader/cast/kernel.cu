// Compiled by clang without the CUDA Toolkit, whose headers would spell these attributes and
// built-ins __global__, blockIdx and so on.
#include "loader/cast/kernel.h"

namespace weightlift {
namespace {

// RunCastThread's access to memory, on a real GPU.
struct GpuMemory {
  template <typename T>
  __attribute__((device)) T Load(uint64_t address) const {
    return *reinterpret_cast<const T*>(address);
  }

  template <typename T>
  __attribute__((device)) void Store(uint64_t address, T value) const {
    *reinterpret_cast<T*>(address) = value;
  }
};

}  // namespace

extern "C" __attribute__((global)) void CastRows(CastKernelArgs args) {
  const uint32_t index =
      __nvvm_read_ptx_sreg_ctaid_x() * __nvvm_read_ptx_sreg_ntid_x() + __nvvm_read_ptx_sreg_tid_x();
  GpuMemory memory;
  RunCastThread(args, index, memory);
}

}  // namespace weightlift
