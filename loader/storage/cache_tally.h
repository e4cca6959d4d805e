#pragma once

#include "loader/storage/storage.h"

namespace weightlift {

// A sum of the sizes of files on shared storage, and of how much is cached on this machine.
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
  // The cached share, from 0 to 1.
  double cached() const { return shared() ? cached_bytes_ / bytes_ : 0; }

 private:
  double bytes_ = 0;
  double cached_bytes_ = 0;
};

}  // namespace weightlift
