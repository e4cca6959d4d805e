// The command line, parsed.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "transport/grpc/endpoint.h"

namespace weightlift {

enum class Subcommand : uint8_t {
  kNone,
  kInspect,
  kFetch,
  kVerify,
  kPlan,
  kLoad,
  kCoordinator,
  kWorker,
  kStatus,
  kCancel,
  kUnload
};

struct Flags {
  // kNone if the command line asked for help, which is then in `help`, or is wrong.
  Subcommand subcommand = Subcommand::kNone;
  std::string help;
  absl::Status error;
  // With an error: the command line is not one for MPI.
  bool names_coordinator = false;

  // The first may hold secrets, and is only for the storage. The second is without them.
  std::string given_checkpoint;
  std::string checkpoint;
  std::string variant;
  bool allow_trailing_bytes = false;
  bool allow_unversioned = false;
  std::optional<uint32_t> files;

  std::string select;
  std::string devices;
  std::string mesh;
  std::string layout = "replicate";
  bool emit_layout = false;
  std::string dtype;
  bool allow_overflow = false;
  bool no_verify = false;
  bool cache = false;
  std::string strategy = "auto";
  std::optional<uint64_t> staging_bytes;
  std::optional<uint64_t> max_buffer_bytes;
  std::optional<uint64_t> alignment;
  uint32_t hosts = 0;
  absl::Duration stall_timeout = absl::Seconds(120);
  bool digest = false;
  bool json = false;
  // A file to write the load's timeline to.
  std::string trace;
  bool json_logs = false;
  // Where to serve /metrics, /healthz and /readyz.
  std::string metrics;
  std::string name;
  // What follows "--".
  std::vector<std::string> command;

  std::string coordinator;
  SecurityFlags security;
  std::vector<std::string> workers;
  std::optional<uint32_t> wait_seconds;
  bool replace = false;
  // A load with a coordinator that is a host of a job, not a client.
  bool one_shot = false;
  std::string job_listen;
  std::string job_id;

  std::string listen = "127.0.0.1:7717";
  std::string socket;
  std::string socket_group;
  std::vector<std::string> allow;
  std::string worker_id;
  std::optional<uint32_t> host_index;
  std::optional<uint64_t> memory_limit;
  std::string peer_listen;
  std::string peer_address;
};

Flags ParseFlags(int argc, const char* const* argv);

}  // namespace weightlift
