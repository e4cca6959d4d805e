// A job's plan: a pure function of its manifest, sharding, hosts and options.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/units.h"
#include "loader/checkpoint/manifest.h"
#include "loader/device/device_kind.h"
#include "loader/layout/casting.h"
#include "loader/layout/sharding.h"
#include "loader/plan/wanted_ranges.h"

namespace weightlift {

// The kind and number of one host's devices.
struct HostShape {
  DeviceKind kind = DeviceKind::kCpu;
  uint32_t devices = 1;
};

// The memory limits and settings of a load that bear on its plan.
struct PlanOptions {
  // The most host memory that a worker sets aside for blocks in flight. At least a page.
  uint64_t staging_bytes = 256 * kMiB;
  uint64_t max_buffer_bytes = 4 * kGiB;
  // A shard in host memory starts at a multiple of this, a power of two up to the page size, and of
  // its element size.
  uint64_t host_alignment = 1;
  // Shards go into memory that the caller provides, so no buffers are allocated.
  bool callers_memory = false;
  // If false, a cast that makes a finite value infinite fails the load.
  bool allow_overflow = false;
  // As in CastOptions.
  std::vector<std::string> keep_f32;
  // Tensors are read one after another, even if their pieces are spread over the files.
  bool tensor_by_tensor = false;
  // If set, the only tensors to load, as indexes into the manifest in rising order.
  std::optional<std::vector<uint32_t>> selection;
  // No read runs across a tensor that is not loaded.
  bool exact_reads = false;
  // As in LoadSpec. Both favour files that have one reader.
  bool verify = false;
  bool cache = false;
  // Each host that reads some of a remote file takes a request that the store rations.
  bool rationed_readers = false;
  // For a plan of only some hosts of a job: how many devices come before theirs, and after.
  uint32_t devices_before = 0;
  uint32_t devices_after = 0;
};

// The part of a plan that is the same for all hosts. HostPlan works out one host's part from it.
class Plan {
 public:
  // A form that directly follows another in a file, within max_gap(), and where it does so.
  struct Successor {
    uint32_t form = 0;
    // In bytes, from the start of the earlier piece to the start of this one.
    uint64_t distance = 0;
    // The earlier pieces, as indexes into sources().
    std::vector<uint32_t> sources;
  };

  // A class of pieces that are the same box of tensors with the same shard spec. They are copied
  // alike, so that is worked out once for each form. `target` and `piece` are the first of them.
  struct Form {
    uint32_t target;
    const Piece* piece;
    // The size of one such piece.
    uint64_t bytes = 0;
    // How many sources have this form.
    uint64_t uses = 0;
    std::vector<Successor> successors;
  };

  // A stored piece of a target, and where it is. Not to be confused with SourceMap's source ids.
  struct Source {
    uint64_t offset;
    uint32_t file;
    uint32_t target;
    uint32_t form;
  };

  // `sharding` is of this manifest, over these hosts' devices.
  static absl::StatusOr<Plan> Create(std::shared_ptr<const Manifest> manifest, Sharding sharding,
                                     std::vector<HostShape> hosts, PlanOptions options);

  const Manifest& manifest() const { return *manifest_; }
  const Sharding& sharding() const { return sharding_; }
  const std::vector<HostShape>& hosts() const { return hosts_; }
  const PlanOptions& options() const { return options_; }

  // The global number of a host's first device.
  uint32_t FirstDevice(uint32_t host) const { return first_devices_[host]; }

  // The target's tensor, with the result's name and shape, and the stored type.
  const StoredTensor& TensorOf(uint32_t target) const {
    return sharding_.targets[target].In(*manifest_);
  }
  Cast CastOf(uint32_t target) const {
    return CastBetween(TensorOf(target).dtype, ShardSpecOf(target).dtype);
  }
  // For a target in which a cast has made a finite value infinite: OK if that is allowed.
  absl::Status AcceptOverflow(uint32_t target) const;
  const ShardSpec& ShardSpecOf(uint32_t target) const {
    return sharding_.shard_specs[sharding_.targets[target].spec];
  }

  // How many targets have each shard spec.
  const std::vector<uint64_t>& spec_uses() const { return spec_uses_; }
  const std::vector<Form>& forms() const { return forms_; }
  const std::vector<uint32_t>& FormsOf(uint32_t spec) const { return forms_of_spec_[spec]; }
  // The pieces in the order in which they are read: by file and offset, unless tensor_by_tensor.
  const std::vector<Source>& sources() const { return sources_; }

  // Whether the files are in an object store, and the widest gap that a read runs across.
  bool remote() const { return remote_; }
  uint64_t max_gap() const { return remote_ ? kMaxRemoteGap : kMaxGap; }
  // The widest gap between two pieces that a read runs across.
  uint64_t max_gap_between() const { return options_.exact_reads ? 0 : max_gap(); }

  // Whether an element that is cast can lie across the end of a page, and so of a block.
  bool straddles() const { return straddles_; }

 private:
  Plan() = default;

  void FindSources();
  void FindSuccessors();

  std::shared_ptr<const Manifest> manifest_;
  Sharding sharding_;
  std::vector<HostShape> hosts_;
  PlanOptions options_;
  std::vector<uint32_t> first_devices_;
  std::vector<uint64_t> spec_uses_;
  std::vector<Form> forms_;
  std::vector<std::vector<uint32_t>> forms_of_spec_;
  std::vector<Source> sources_;
  bool remote_ = false;
  bool straddles_ = false;
};

}  // namespace weightlift
