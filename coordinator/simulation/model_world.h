// What the workers of a simulation have in common: checkpoints, a network, and event counts.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "loader/checkpoint/manifest.h"
#include "loader/plan/relays.h"
#include "weightlift/internal/control.pb.h"

namespace weightlift {

// A worker's copy of one file, of every checkpoint.
struct ModelFile {
  bool present = true;
  // Equal for the very same file.
  uint64_t identity = 0;
  uint64_t content = 0;
};

inline constexpr uint32_t kModelFiles = 2;
using ModelFiles = std::array<ModelFile, kModelFiles>;

// A checkpoint's name is its size in MiB. The manifest has each file's true content in place of its
// header hash, for the rules to go by.
Manifest ModelManifest(const std::string& checkpoint, const ModelFiles& files);

// A table of which hosts want which blocks of an exchange, by the real plan.
struct ModelRoutes {
  // By source id, then by block: hosts.
  std::vector<std::vector<std::vector<uint32_t>>> wanted_by;
  std::vector<uint32_t> file_of;  // By block.
  uint64_t block_bytes = 0;
  // By source id: worker ids.
  std::vector<std::vector<std::string>> holders;
};

// A simulated message: one block of one source, with no payload.
struct ModelChunk {
  uint64_t load = 0;
  uint32_t source_id = 0;
  uint64_t block = 0;
  Branch branch;
};

// The state that all model workers share: routes, the network, and the rules that were broken.
class ModelWorld {
 public:
  // The routes last as long as the world.
  const ModelRoutes& RoutesOf(const internal::LoadRecord& record,
                              const internal::ResidentSourceSpec& resident_source);

  void Require(bool holds, std::string_view rule);
  // The first rule that was broken.
  const absl::Status& verdict() const { return verdict_; }

  // Returns false if the receiver cannot take it yet. A chunk that is lost counts as sent.
  std::function<bool(const std::string& from, const std::string& address, const ModelChunk&)> send;
  // How often each thing has happened.
  std::map<std::string, int> counts;

 private:
  std::map<uint64_t, ModelRoutes> routes_;  // By load.
  absl::Status verdict_;
};

}  // namespace weightlift
