#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace weightlift {

// Where the local cache keeps one remote file, and how it gets there.
struct CachePlace {
  // The whole file's folder and name. Without a name, it is named by its hash.
  std::string folder;
  std::string name;
  // Its name in that folder until it is whole.
  std::string partial_name;
  // The file that a writer holds an flock on.
  std::string lock;
  // If set, a link is made here that leads to the whole file.
  std::string link;
  // The most that the cache holds. If set, `make_room` is called with the lock held, before a
  // write.
  uint64_t limit = UINT64_MAX;
  std::function<void()> make_room;
};

}  // namespace weightlift
