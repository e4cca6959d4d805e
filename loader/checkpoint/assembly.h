// Turns the entries of all headers into the checkpoint's tensors.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/checkpoint/header.h"
#include "loader/checkpoint/manifest.h"
#include "loader/checkpoint/selection.h"

namespace weightlift {

// A checkpoint's tensors, each with its pieces from all files.
struct Assembly {
  std::vector<StoredTensor> tensors;
  // Why a sharded torch save may lack files though no gap shows. Empty if it cannot.
  std::string doubt;
};

// Applies the index and joins the pieces of torch's sharded saves. `files` and `headers` follow
// `selection.files`. Adds to `warnings`.
absl::StatusOr<Assembly> AssembleTensors(const Selection& selection,
                                         std::span<const StoredFile> files,
                                         std::vector<Header> headers,
                                         std::vector<std::string>& warnings);

}  // namespace weightlift
