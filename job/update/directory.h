#pragma once

#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "absl/status/status.h"
#include "job/update/relay_table.h"
#include "job/update/wire.h"

namespace weightlift {

// What rank 0 of a publisher tells subscribers: which versions there are, and whom to fetch from.
// Thread-safe.
class Directory {
 public:
  // Once every rank holds it. `layout` is a PublishedLayout. Versions before `oldest` are
  // forgotten.
  void Add(uint64_t version, uint64_t layout_id, std::string layout, uint64_t oldest);

  absl::Status Answer(const internal::UpdateRequest::Await& await, MessageStream& stream);
  absl::Status Answer(const internal::UpdateRequest::Progress& progress, MessageStream& stream);

 private:
  std::mutex mutex_;
  std::condition_variable_any added_;
  std::map<uint64_t, internal::UpdateReply::Found> versions_;
  RelayTable relays_;
};

}  // namespace weightlift
