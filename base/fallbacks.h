#pragma once

#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace weightlift {

// A list of the fast paths that the system refused, for the report. Thread-safe.
class Fallbacks {
 public:
  // `note` reads "FEATURE refused (WHY); WHAT IS DONE INSTEAD". Repeats are dropped.
  void Add(std::string note) {
    const std::scoped_lock lock(mutex_);
    notes_.insert(std::move(note));
  }

  std::vector<std::string> notes() const {
    const std::scoped_lock lock(mutex_);
    return {notes_.begin(), notes_.end()};
  }

 private:
  mutable std::mutex mutex_;
  std::set<std::string> notes_;
};

}  // namespace weightlift
