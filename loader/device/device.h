// Where weights go: a GPU, or host memory. Every error names the device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/descriptor.h"
#include "base/fallbacks.h"
#include "loader/cast/cast.h"
#include "loader/device/device_kind.h"

namespace weightlift {

// An address in a device's memory. For host memory, a pointer of this process.
using Address = uint64_t;

// Whether a region can be handed to other processes.
enum class Sharing : uint8_t { kPrivate, kShareable };

// What another process may do with a shared region.
enum class Access : uint8_t { kRead, kWrite };

// One exported buffer of a region: a memfd, or a CUDA virtual-memory handle. Closed on exec.
struct SharedBuffer {
  Descriptor fd;
  uint64_t bytes = 0;
};

// Gives the descriptor of one buffer after another.
using NextDescriptor = absl::FunctionRef<absl::StatusOr<Descriptor>()>;

// A range of device memory, made of buffers mapped side by side, so that a shard may span several.
// Destruction frees them, except for those that are still held through Export.
class Region {
 public:
  virtual ~Region() = default;

  // A multiple of the page size.
  virtual Address address() const = 0;

  // Must be called before the first copy into these bytes of the region. Shareable host memory
  // takes its pages here, which takes about as long as filling them. Thread-safe, and quick where
  // it was done before.
  virtual absl::Status MakeResident(uint64_t /*offset*/, uint64_t /*bytes*/,
                                    Fallbacks& /*fallbacks*/) {
    return absl::OkStatus();
  }

  // Fresh descriptors for the buffers of a kShareable region, in order; FAILED_PRECONDITION for any
  // other. A GPU may have rounded their sizes up. kRead seals host memory against writing for
  // good: nothing may be put there afterwards, and kWrite is FAILED_PRECONDITION. It does not take
  // back what an earlier kWrite gave. On a GPU the importer sets its own access. Thread-safe, and
  // its time does not grow with the bytes.
  virtual absl::StatusOr<std::vector<SharedBuffer>> Export(Access access) = 0;
};

// A 2-D copy: `rows` runs of `row_bytes` each, from host memory to a device. Pitches are at least a
// row's size on their side, and mean nothing when there is one row.
struct Plane {
  const std::byte* from = nullptr;
  uint64_t from_pitch = 0;
  Address to = 0;
  uint64_t to_pitch = 0;
  uint64_t row_bytes = 0;
  uint64_t rows = 1;
  // `row_bytes` counts the source, and is whole elements. Only the destination need be aligned.
  Cast cast;
  // The id by which CopyQueue::Overflowed reports this plane.
  uint32_t label = 0;
};

// A 2-D copy: `rows` runs of `row_bytes` each, from a device back to host memory. Pitches are as in
// a Plane.
struct Readback {
  Address from = 0;
  uint64_t from_pitch = 0;
  std::byte* to = nullptr;
  uint64_t to_pitch = 0;
  uint64_t row_bytes = 0;
  uint64_t rows = 1;
};

// An ordered queue of asynchronous copies to and from one device, like a CUDA stream. For one
// thread at a time. Destruction waits for the copies.
class CopyQueue {
 public:
  // A point in the queue, like a CUDA event: done when all copies before it are. Later tickets are
  // larger.
  using Ticket = uint64_t;

  virtual ~CopyQueue() = default;

  // Starts a copy. Its source must stay as it is until a later ticket is done.
  virtual absl::Status Put(const Plane& plane) = 0;

  // Starts a copy back. Its bytes are there once a later ticket is done.
  virtual absl::Status Get(const Readback& readback) = 0;

  virtual absl::StatusOr<Ticket> Mark() = 0;
  virtual absl::StatusOr<bool> IsDone(Ticket ticket) = 0;
  virtual absl::Status Wait(Ticket ticket) = 0;

  // The label of one of the planes whose cast made a finite value infinite, if any did. All that
  // was put must be done. The call clears the record, and is quick where nothing was cast.
  virtual absl::StatusOr<std::optional<uint32_t>> Overflowed() = 0;
};

// A handle that keeps host memory page-locked until it is destroyed, which may be after its device.
class Pin {
 public:
  virtual ~Pin() = default;
};

// A limited amount of memory that allocations count against: a GPU's, a machine's or a cgroup's.
struct MemoryPool {
  // Equal wherever the same pool is meant, across processes and machines.
  std::string key;
  // For messages: "memory of cuda:0 (NVIDIA H100)", "the cgroup's memory limit".
  std::string description;
  uint64_t free_bytes = 0;
};

// The identity of a device, known without opening it.
struct DeviceInfo {
  DeviceKind kind = DeviceKind::kCpu;
  // The device's name in this process: "cuda:2", "cpu:0".
  std::string name;
  // "GPU-…", as nvidia-smi prints it. Empty for host memory.
  std::string uuid;
  // "NVIDIA H100 80GB HBM3". Empty for host memory.
  std::string model;
  // The host's NUMA node that is nearest to a GPU, where the driver knows it.
  std::optional<int> numa_node;
};

// An open GPU, or host memory: it allocates regions and makes the queues that fill them.
// Thread-safe. It outlives its regions and queues.
class Device {
 public:
  virtual ~Device() = default;

  virtual const DeviceInfo& info() const = 0;

  // An allocation counts against every one of these pools.
  virtual absl::StatusOr<std::vector<MemoryPool>> Pools() = 0;

  // Allocates a region with buffers of these sizes. Each size is a positive multiple of
  // BufferGranularity, and there is at least one. RESOURCE_EXHAUSTED if they do not fit. After an
  // error nothing stays allocated. Host memory arrives on first touch, or with MakeResident.
  // Private memory of a GPU, like imported memory, is open to every GPU that can reach that one.
  virtual absl::StatusOr<std::unique_ptr<Region>> Allocate(std::span<const uint64_t> buffer_bytes,
                                                           Sharing sharing,
                                                           Fallbacks& fallbacks) = 0;

  // Maps what a region of the same device has exported, in any process, with the sizes that Export
  // gave. Each descriptor is closed before the next is asked for. The result outlasts the exporter,
  // and on a GPU its destruction first waits for all work in the primary context.
  virtual absl::StatusOr<std::unique_ptr<Region>> Import(std::span<const uint64_t> buffer_bytes,
                                                         Access access, NextDescriptor next) = 0;

  // Page-locks `memory`, which is page-aligned, for asynchronous copies with all devices of this
  // kind. Null where that is needless or refused; copies from it are still right.
  virtual std::unique_ptr<Pin> PinSource(std::span<std::byte> memory, Fallbacks& fallbacks) = 0;

  virtual absl::StatusOr<std::unique_ptr<CopyQueue>> NewQueue() = 0;

  // Reads device memory, synchronously. It sees only the copies that have finished.
  virtual absl::Status Read(Address from, std::span<std::byte> into) = 0;
};

}  // namespace weightlift
