// The stand-in's environment variables. docs/gpu.md lists them.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <string>
#include <vector>

namespace weightlift::stand_in {

// An injected failure: which call of which driver function returns which error.
struct Fault {
  // The function's name, without its version suffix. Empty if nothing is to fail.
  std::string function;
  // Which call fails, counted from 1. 0 means every call.
  uint64_t call = 0;
  CUresult result = CUDA_ERROR_UNKNOWN;
};

// The simulated machine and its faults, as the environment describes them.
struct Settings {
  // The GPUs that CUDA_VISIBLE_DEVICES leaves, by ordinal.
  std::vector<CUuuid> devices;
  uint64_t memory_bytes = 0;
  // The machine's GPUs come in groups of this many, each on a NUMA node of its own. Only those of
  // one group can reach each other's memory. 0 for one group, on a machine without NUMA.
  uint64_t group_size = 0;
  // The ordinal of a GPU that can reach its group, but is refused access to it all the same.
  uint64_t out_of_peers = UINT64_MAX;
  uint64_t granularity = 0;
  uint64_t max_pitch = 0;
  bool can_share = true;
  bool can_rdma = true;
  // In any mode but the default, another process is taken to have the GPU.
  CUcomputemode compute_mode = CU_COMPUTEMODE_DEFAULT;
  // As if another thread were capturing a graph all along, in the global mode.
  bool capturing = false;
  // If not 0, copies advance only in cuEventSynchronize, which takes this long.
  uint64_t wait_ms = 0;
  Fault fault;
  std::string log_path;

  int GroupOf(CUdevice device) const;
};

// Aborts on a malformed value, so that a test cannot quietly run without its fault.
Settings ReadSettings();

}  // namespace weightlift::stand_in
