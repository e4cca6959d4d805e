#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "weightlift/internal/control.pb.h"

namespace weightlift {

// A worker with no threads and no files: it follows control.proto, and works when it is told to.
// It has one GPU of a fixed size. A checkpoint's name is its size in MiB.
class ModelWorker {
 public:
  struct Part {
    internal::LoadRecord record;
    internal::Part::Phase phase = internal::Part::SCANNING;
    // What it holds, and what it will.
    uint64_t bytes = 0;
    uint64_t planned_bytes = 0;
    uint64_t steps = 0;
    uint32_t clients = 0;
    std::set<uint64_t> replaces;
    absl::Status error;
  };

  ModelWorker(std::string id, uint64_t incarnation, uint64_t capacity)
      : id_(std::move(id)), incarnation_(incarnation), capacity_(capacity) {}

  void Handle(const internal::Command& command);
  // Takes each part that is at work one phase on.
  void Work();
  // Fails each part that is at work. Returns whether there was one.
  bool Fail(const absl::Status& error);
  // To the newest committed part. Returns whether there was one.
  bool Attach();
  void DetachAll();

  internal::WorkerMessage State();
  std::vector<internal::WorkerMessage> TakeAnswers() { return std::exchange(answers_, {}); }

  const std::string& id() const { return id_; }
  uint64_t incarnation() const { return incarnation_; }
  uint64_t capacity() const { return capacity_; }
  uint64_t used_bytes() const;
  const std::map<uint64_t, Part>& parts() const { return parts_; }

  std::optional<uint32_t> host_index;

 private:
  void Prepare(const internal::Command::Prepare& prepare, Part& part);
  void Answer(const Part& part);

  std::string id_;
  uint64_t incarnation_;
  uint64_t capacity_;
  uint64_t sequence_ = 0;
  std::map<uint64_t, Part> parts_;
  std::vector<internal::WorkerMessage> answers_;
};

// Replicates a checkpoint of `mebibytes`, an even number, onto the workers.
v1::LoadRequest ModelRequest(const std::string& name, uint64_t mebibytes,
                             const std::vector<std::string>& workers);

}  // namespace weightlift
