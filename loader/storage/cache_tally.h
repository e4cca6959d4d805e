#pragma once

#include "loader/storage/storage.h"

namespace weightlift {

// Of some files, those on shared storage, and how much of them is cached on this machine.
class CacheTally {
 public:
  void Add(const File& file) {
    if (!file.shared()) return;
    bytes_ += static_cast<double>(file.size());
    cached_bytes_ += static_cast<double>(file.size()) * file.CachedShare();
  }

  void Add(const CacheTally& other) {
    bytes_ += other.bytes_;
    cached_bytes_ += other.cached_bytes_;
  }

  bool shared() const { return bytes_ > 0; }
  // From 0 to 1.
  double cached() const { return shared() ? cached_bytes_ / bytes_ : 0; }

 private:
  double bytes_ = 0;
  double cached_bytes_ = 0;
};

}  // namespace weightlift
