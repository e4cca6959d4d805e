#pragma once

#include "base/fork_lock.h"
#include "re2/re2.h"

namespace weightlift {

// A constant RE2 pattern, compiled on first use. Unlike LazyRE2 it is safe across a fork: a pattern
// has locks of its own, so `*pattern` holds a ForkLock to the end of the expression.
class StaticPattern {
 public:
  // A reference to the compiled pattern, with the ForkLock that guards its use.
  class Use {
   public:
    explicit Use(const LazyRE2& pattern) : pattern_(*pattern) {}
    operator const RE2&() const { return pattern_; }  // NOLINT(google-explicit-constructor)

   private:
    ForkLock lock_;  // First: compiling needs it too.
    const RE2& pattern_;
  };

  // NOLINTNEXTLINE(google-explicit-constructor)
  constexpr StaticPattern(const char* text, RE2::CannedOptions options = RE2::DefaultOptions)
      : pattern_{text, options} {}

  Use operator*() const { return Use(pattern_); }

 private:
  LazyRE2 pattern_;
};

}  // namespace weightlift
