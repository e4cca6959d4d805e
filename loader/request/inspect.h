// Describes a checkpoint from its headers, for `weightlift inspect --json` and for Python.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "loader/storage/storage.h"
#include "weightlift/v1/load.pb.h"
#include "weightlift/v1/report.pb.h"

namespace weightlift {

// The checkpoint's files, with their metadata, and its tensors. Of `spec`, only the variant, the
// number of files and what a scan may let pass count. Errors are those of ScanCheckpoint.
absl::StatusOr<v1::Inspection> Inspect(Storage& storage, const std::string& checkpoint,
                                       const v1::LoadSpec& spec);

}  // namespace weightlift
