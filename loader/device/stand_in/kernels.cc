// Modules and launches. The only kernel is the one that casts: its PTX is checked but not run, and
// the source that it was compiled from runs on the host in its place.
#include <algorithm>
#include <string>

#include "loader/cast/kernel.h"
#include "loader/device/stand_in/device_access.h"
#include "loader/device/stand_in/state.h"

namespace weightlift::stand_in {
namespace {

constexpr unsigned kMaxBlockThreads = 1024;

// The device ranges that a launch may touch, according to its arguments.
struct Footprint {
  explicit Footprint(const CastKernelArgs& args)
      : from{args.from, uint64_t{args.rows} * args.row_elements * FloatBytes(args.cast.from)},
        to{args.to, (args.rows - 1) * args.to_pitch + args.row_elements * FloatBytes(args.cast.to)},
        overflow{args.overflow, sizeof(uint64_t)} {}

  Range from;
  Range to;
  Range overflow;
};

// Device memory as the kernel sees it. It faults on an access that is misaligned or outside the
// footprint.
class KernelMemory {
 public:
  KernelMemory(State& state, const Footprint& footprint) : state_(state), footprint_(footprint) {}

  bool faulted() const { return faulted_; }

  template <typename T>
  T Load(uint64_t address) {
    T value = 0;
    if (Allows(footprint_.from, address, sizeof(T))) {
      ReadDevice(state_, address, reinterpret_cast<std::byte*>(&value), sizeof(T));
    }
    return value;
  }

  template <typename T>
  void Store(uint64_t address, T value) {
    const Range& range = address == footprint_.overflow.start ? footprint_.overflow : footprint_.to;
    if (Allows(range, address, sizeof(T))) {
      WriteDevice(state_, address, reinterpret_cast<const std::byte*>(&value), sizeof(T));
    }
  }

 private:
  bool Allows(const Range& range, uint64_t address, uint64_t bytes) {
    faulted_ |= address % bytes != 0 || address < range.start ||
                address + bytes > range.start + range.bytes;
    return !faulted_;
  }

  State& state_;
  Footprint footprint_;
  bool faulted_ = false;
};

void RunKernel(State& state, CUdevice device, const CastKernelArgs& args, uint32_t threads) {
  const Footprint footprint(args);
  KernelMemory memory(state, footprint);
  // Backwards, since a GPU promises no order.
  for (uint32_t index = threads; index-- > 0;) RunCastThread(args, index, memory);
  if (memory.faulted()) {
    state.context_faults[device] =
        Violation(CUDA_ERROR_ILLEGAL_ADDRESS, "a kernel made an illegal access");
  }
  for (const Range& range : {footprint.from, footprint.to}) Evict(state, range.start, range.bytes);
}

CUresult CheckArgs(State& state, const CastKernelArgs& args) {
  WL_REQUIRE(!args.cast.none() && args.rows > 0 && args.row_elements > 0, "nothing to cast");
  const uint64_t to_unit = FloatBytes(args.cast.to);
  WL_REQUIRE_OR(args.from % args.cast.unit() == 0 && args.to % to_unit == 0 &&
                    (args.rows == 1 || args.to_pitch % to_unit == 0) &&
                    args.overflow % sizeof(uint64_t) == 0,
                CUDA_ERROR_MISALIGNED_ADDRESS, "an address is misaligned");
  const auto [from, to, overflow] = Footprint(args);
  WL_REQUIRE(args.rows == 1 || args.to_pitch >= args.row_elements * to_unit, "the rows overlap");
  WL_REQUIRE(!Overlap(from, to) && !Overlap(from, overflow) && !Overlap(to, overflow),
             "the kernel's ranges overlap");
  const CUdevice device = ContextStack().back();
  WL_PASS_ON(CheckAccess(state, device, from.start, from.bytes, CU_MEM_ACCESS_FLAGS_PROT_READ));
  for (const auto& [start, bytes] : {to, overflow}) {
    WL_PASS_ON(CheckAccess(state, device, start, bytes, CU_MEM_ACCESS_FLAGS_PROT_READWRITE));
  }
  return CUDA_SUCCESS;
}

CUresult CheckModule(State& state, CUmodule module) {
  WL_REQUIRE_CONTEXT(state);
  WL_REQUIRE_HANDLE(state.modules, module);
  WL_REQUIRE_OR(state.modules.at(module).device == ContextStack().back(),
                CUDA_ERROR_INVALID_CONTEXT, "the module belongs to another context");
  return CUDA_SUCCESS;
}

bool Has(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return Call(__func__, [&](State& state) {
    WL_REQUIRE_CONTEXT(state);
    const std::string ptx = static_cast<const char*>(image);
    WL_REQUIRE_OR(
        Has(ptx, "\n.version ") && Has(ptx, "\n.target sm_") && Has(ptx, "\n.address_size 64"),
        CUDA_ERROR_INVALID_PTX, "the image is not 64-bit PTX");
    WL_REQUIRE_OR(!Has(ptx, ".extern "), CUDA_ERROR_INVALID_PTX, "the PTX needs linking");
    *module = reinterpret_cast<CUmodule>(++state.last_handle);
    state.modules[*module] = {.device = ContextStack().back(), .ptx = ptx};
    return CUDA_SUCCESS;
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return Call(__func__, [&](State& state) {
    WL_PASS_ON(CheckModule(state, module));
    const std::string& ptx = state.modules.at(module).ptx;
    const std::string entry = name;
    WL_REQUIRE_OR(entry == kCastKernelName && Has(ptx, ".visible .entry " + entry + "("),
                  CUDA_ERROR_NOT_FOUND, "no such kernel");
    WL_REQUIRE(Has(ptx, entry + "_param_0[" + std::to_string(sizeof(CastKernelArgs)) + "]\n)"),
               "the PTX has other parameters than the host's kernel");
    *function = reinterpret_cast<CUfunction>(++state.last_handle);
    state.functions[*function] = module;
    return CUDA_SUCCESS;
  });
}

CUresult cuModuleUnload(CUmodule module) {
  return Call(__func__, [&](State& state) {
    WL_PASS_ON(CheckModule(state, module));
    WL_REQUIRE(!AnyPending(state, [&](const Operation& launch) { return launch.module == module; }),
               "a launch from the module is pending");
    state.modules.erase(module);
    return CUDA_SUCCESS;
  });
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** parameters, void** extra) {
  return Call(__func__, [&](State& state) {
    WL_PASS_ON(CheckStream(state, stream));
    WL_REQUIRE_HANDLE(state.functions, function);
    CUmodule module = state.functions.at(function);
    WL_PASS_ON(CheckModule(state, module));
    WL_REQUIRE(grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1,
               "the kernel has one dimension");
    const uint64_t threads = uint64_t{grid_x} * block_x;
    WL_REQUIRE(threads > 0 && threads <= INT32_MAX && block_x <= kMaxBlockThreads,
               "the grid or the block is empty or too large");
    WL_REQUIRE(shared_bytes == 0 && parameters != nullptr && extra == nullptr,
               "the kernel takes a list of parameters and no shared memory");
    const CastKernelArgs args = *static_cast<const CastKernelArgs*>(parameters[0]);
    WL_PASS_ON(CheckArgs(state, args));
    const auto [from, to, overflow] = Footprint(args);
    Stream& queue = state.streams.at(stream);
    const auto run = [device = queue.device, args, threads](State& now) {
      RunKernel(now, device, args, threads);
    };
    queue.pending.push_back({.ranges = {from, to, overflow}, .module = module, .perform = run});
    return CUDA_SUCCESS;
  });
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace weightlift::stand_in
