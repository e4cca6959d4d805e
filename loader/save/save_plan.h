// Who writes which file of a save, and in which rounds. A pure function of its inputs.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/save/file_set.h"
#include "loader/save/merge.h"
#include "weightlift/internal/save.pb.h"

namespace weightlift {

// A save goes in rounds. In each, every writer gets the next window of its files' bytes, by a job
// whose source is the ranks' live tensors.
struct SavePlan {
  // One rank, as a possible writer.
  struct Rank {
    std::string machine;
    bool sees_folder = false;
  };
  // What all files and rounds follow from, besides the tensors.
  struct Options {
    uint64_t max_file_bytes = 0;
    uint64_t staging_bytes = 0;
    std::string format;
    std::string save_id;
  };

  // Some rank sees the folder. The parts' files have no names yet.
  static absl::StatusOr<SavePlan> Create(MergedTensors merged, std::span<const Rank> ranks,
                                         const Options& options);

  // Where a file is in `parts`.
  struct Writer {
    uint32_t rank = 0;
    int file = 0;
  };

  MergedTensors merged;
  std::vector<SavedFile> files;
  std::vector<Writer> writers;            // By file.
  std::vector<internal::SavePart> parts;  // By rank.
  // By round: the tensors that it has a slab of.
  std::vector<std::shared_ptr<const Manifest>> manifests;
};

// The shares of a rank's staging budget: each of two windows, the exchange, and a store's own
// buffers.
inline uint64_t WindowBytes(uint64_t staging_bytes) { return staging_bytes / 4; }
inline uint64_t ExchangeBytes(uint64_t staging_bytes) { return staging_bytes / 8; }
inline uint64_t UploadBytes(uint64_t staging_bytes) { return staging_bytes / 4; }

}  // namespace weightlift
