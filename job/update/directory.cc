#include "job/update/directory.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/status.h"
#include "job/update/snapshots.h"

namespace weightlift {

void Directory::Add(uint64_t version, uint64_t layout_id, std::string layout, uint64_t oldest) {
  const std::scoped_lock lock(mutex_);
  versions_.erase(versions_.begin(), versions_.lower_bound(oldest));
  relays_.ForgetBefore(oldest);
  internal::UpdateReply::Found& found = versions_[version];
  found.set_version(version);
  found.set_layout_id(layout_id);
  found.set_layout(std::move(layout));
  added_.notify_all();
}

absl::Status Directory::Answer(const internal::UpdateRequest::Await& await, MessageStream& stream) {
  const absl::Time deadline = SteadyNow() + absl::Seconds(await.seconds());
  const auto has_come = [&] {
    return !versions_.empty() && versions_.rbegin()->first >= await.version();
  };
  std::unique_lock lock(mutex_);
  while (!added_.wait_for(lock, stream.stop(),
                          absl::ToChronoNanoseconds(std::min(kSignOfLife, deadline - SteadyNow())),
                          has_come)) {
    lock.unlock();
    if (SteadyNow() >= deadline) {
      return absl::DeadlineExceededError(absl::StrCat(
          "version ", await.version(), " has not been published after ", await.seconds(), " s"));
    }
    WL_RETURN_IF_ERROR(stream.Send(""));
    lock.lock();
  }
  const auto found = await.exactly() ? versions_.find(await.version()) : std::prev(versions_.end());
  if (found == versions_.end()) return NoLongerKept(await.version());
  internal::UpdateReply reply;
  reply.mutable_found()->set_version(found->first);
  reply.mutable_found()->set_layout_id(found->second.layout_id());
  if (found->second.layout_id() != await.known_layout())
    reply.mutable_found()->set_layout(found->second.layout());
  lock.unlock();
  return stream.Send(reply.SerializeAsString());
}

absl::Status Directory::Answer(const internal::UpdateRequest::Progress& progress,
                               MessageStream& stream) {
  internal::UpdateReply reply;
  {
    const std::scoped_lock lock(mutex_);
    reply.set_source(relays_.SourceFor(progress, SteadyNow()));
  }
  return stream.Send(reply.SerializeAsString());
}

}  // namespace weightlift
