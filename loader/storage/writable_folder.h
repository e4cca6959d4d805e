// Where a save puts its files: a folder on a file system, or a prefix in a bucket.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"

namespace weightlift {

// Writes one new file from front to back. For one thread at a time. If it is destroyed before
// Finish, the start of the file may stay.
class FileWriter {
 public:
  virtual ~FileWriter() = default;

  // Quickest where the bytes' address equals their offset in the file, modulo the page size.
  virtual absl::Status Append(std::span<const std::byte> bytes) = 0;
  // Once all of its size is appended. The file is durable after it.
  virtual absl::Status Finish() = 0;
};

// The changes that a save makes to one folder. Each is durable when it returns, and others see all
// of it or none. Its files are read through a Storage. Thread-safe, and it outlives its writers.
class WritableFolder {
 public:
  virtual ~WritableFolder() = default;

  // Makes the folder if need be, and keeps other saves out for as long as this lives, where the
  // store can.
  virtual absl::Status Lock() = 0;

  // `name` does not exist.
  virtual absl::StatusOr<std::unique_ptr<FileWriter>> NewFile(const std::string& name,
                                                              uint64_t size) = 0;
  // Creates or replaces a small file. A kill may leave `temporary` behind.
  virtual absl::Status Put(const std::string& name, const std::string& contents,
                           const std::string& temporary) = 0;
  // A second name for a file. An error where the store has no such thing.
  virtual absl::Status Link(const std::string& name, const std::string& new_name) = 0;
  // Also removes what an unfinished writer has left. OK if there is no such file.
  virtual absl::Status Remove(const std::string& name) = 0;
};

}  // namespace weightlift
