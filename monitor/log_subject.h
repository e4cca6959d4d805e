#pragma once

#include <cstdint>
#include <string_view>
#include <utility>

namespace weightlift {

// A scope that says what this thread's log lines are about, for a logger that has fields. The
// innermost counts. The strings outlive it.
class LogSubject {
 public:
  // The model and the worker that a line is about. Empty or 0 where not known.
  struct Fields {
    std::string_view name;
    uint64_t version = 0;
    std::string_view worker;
  };

  explicit LogSubject(Fields fields) : outer_(std::exchange(Slot(), fields)) {}
  LogSubject(const LogSubject&) = delete;
  LogSubject& operator=(const LogSubject&) = delete;
  ~LogSubject() { Slot() = outer_; }

  static Fields Current() { return Slot(); }

 private:
  static Fields& Slot() {
    thread_local Fields fields;
    return fields;
  }

  const Fields outer_;
};

}  // namespace weightlift
