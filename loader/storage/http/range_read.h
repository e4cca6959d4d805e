// One range of one object, through all its redirects, retries and hedges.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "loader/storage/http/open_object.h"
#include "loader/storage/http/read_pacer.h"
#include "loader/storage/http/retry_state.h"

namespace weightlift {

// The state that the RangeReads of one queue share.
struct RangeContext {
  std::shared_ptr<ReadPacer> pacer;
  std::shared_ptr<HttpNotification> notification = std::make_shared<HttpNotification>();
};

class RangeMemory;

// The read of one byte range of an object into memory. The pool only moves bytes. All else happens
// in Advance, on the one thread that owns this, where renewing credentials may block. Once it is
// destroyed, its memory is written no more.
class RangeRead {
 public:
  // `context` and `open` outlive it. `into` is not empty, nor is any of its spans.
  RangeRead(const RangeContext& context, OpenObject& open, uint64_t offset,
            std::vector<std::span<std::byte>> into);
  RangeRead(const RangeRead&) = delete;
  RangeRead& operator=(const RangeRead&) = delete;
  ~RangeRead();

  // Does what is due, and returns whether all bytes are there. To be called first, whenever the
  // context's notification fires, and at `wake`, which it may bring forward. Errors name the
  // object.
  absl::StatusOr<bool> Advance(absl::Time now, absl::Time& wake);

 private:
  // A series of tries. A hedge is a second one, for whatever is still missing.
  struct Runner {
    RetryState retry{JitterSeed()};
    // Null while it waits for `due`.
    std::shared_ptr<HttpTry> attempt;
    absl::Time due = absl::InfinitePast();
    // How the current try was sent, and its first byte.
    OpenObject::Way way;
    uint64_t from = 0;
    // How often the server has refused it since its last progress.
    int refusals = 0;
    bool credentials_refused = false;
  };

  absl::Status Step(Runner& runner, absl::Time now);
  absl::Status Send(Runner& runner, OpenObject::Way way);
  absl::Status Conclude(Runner& runner, const HttpTry& attempt);
  absl::Status ConcludeScout(Runner& runner, const HttpTry& attempt);
  void AwaitRetry(Runner& runner, absl::Time due);
  absl::Status HandleRefusal(Runner& runner, const HttpResponse& response);
  void ConsiderHedge(absl::Time now);
  absl::Status Named(const absl::Status& status) const;

  const RangeContext& context_;
  OpenObject& open_;
  const std::shared_ptr<RangeMemory> memory_;
  std::list<Runner> runners_{1};
  bool has_queued_ = false;
  bool done_ = false;
  uint64_t hedged_bytes_ = 0;
};

}  // namespace weightlift
