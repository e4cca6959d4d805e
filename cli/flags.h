// The command line, parsed.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace weightlift {

enum class Subcommand : uint8_t { kNone, kInspect, kPlan, kLoad };

struct Flags {
  // kNone if the command line asked for help, which is then in `help`, or is wrong.
  Subcommand subcommand = Subcommand::kNone;
  std::string help;
  absl::Status error;

  std::string checkpoint;
  std::string variant;
  bool allow_trailing_bytes = false;

  std::string devices;
  std::string mesh;
  std::string layout = "replicate";
  std::string strategy = "auto";
  std::optional<uint64_t> staging_bytes;
  std::optional<uint64_t> max_buffer_bytes;
  uint32_t hosts = 0;
  absl::Duration stall_timeout = absl::Seconds(120);
  bool digest = false;
  bool json = false;
};

Flags ParseFlags(int argc, const char* const* argv);

}  // namespace weightlift
