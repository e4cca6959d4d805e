#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/time/time.h"
#include "weightlift/v1/load.pb.h"

namespace weightlift {

// Shows a load's progress on stderr: a bar on a terminal, a line every few seconds in a log.
class ProgressDisplay {
 public:
  ProgressDisplay() : ProgressDisplay("loading") {}
  // `doing` begins its lines in a log, and is a literal.
  explicit ProgressDisplay(const char* doing);

  // Call it as often as you like. Each of the report's warnings is printed once.
  void Show(const v1::Model& model, const v1::Report& report, absl::Time now);
  void ShowBytes(uint64_t done, uint64_t total, absl::Time now);

 private:
  const char* doing_;
  std::optional<int> columns_;  // Of the terminal, if stderr ends up on one.
  std::string detail_;
  int warnings_ = 0;  // Printed so far.
  std::optional<absl::Time> started_;
  absl::Time next_ = absl::InfinitePast();
  bool bar_is_last_line_ = false;
  bool complete_ = false;
};

}  // namespace weightlift
