#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "loader/pipeline/file_checks.h"
#include "loader/storage/storage.h"
#include "worker/exchange/block_source.h"

namespace weightlift {

// Gives a file of the manifest, which stays open for as long as the function is kept. Thread-safe.
using FileOpener = std::function<absl::StatusOr<const File*>(uint32_t file)>;

// Blocks from the checkpoint's files. A block is given only if its file was unchanged after the
// read. A file that is read whole and in order is checked, before its last block is given.
std::shared_ptr<BlockSource> NewStorageSource(std::shared_ptr<Storage> storage, FileOpener open,
                                              FileChecks::Options checks = {});

}  // namespace weightlift
