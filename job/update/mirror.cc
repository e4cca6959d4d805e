#include "job/update/mirror.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/status.h"
#include "job/update/delta.h"

namespace weightlift {
namespace {

absl::Status NotRelayed() { return absl::AbortedError("the relay is not fetching that version"); }

}  // namespace

Mirror::Mirror(std::shared_ptr<const PublishedVersion::Layout> layout, SlicePlan plan,
               bool allow_overflow, HostMemory memory)
    : layout_(std::move(layout)),
      plan_(std::move(plan)),
      allow_overflow_(allow_overflow),
      memory_(std::move(memory)),
      states_(plan_.chunks.size()) {
  std::string facts = absl::StrCat(layout_->id, " ", allow_overflow);
  for (const SlicePlan::Chunk& chunk : plan_.chunks)
    absl::StrAppend(&facts, " ", chunk.rank, chunk.wanted.SerializeAsString());
  view_ = HashOfChunk(std::as_bytes(std::span(facts)));
}

absl::StatusOr<std::shared_ptr<Mirror>> Mirror::Create(
    std::shared_ptr<const PublishedVersion::Layout> layout, std::span<const Slice> slices,
    bool allow_overflow) {
  WL_ASSIGN_OR_RETURN(SlicePlan plan, SlicePlan::Create(layout->manifest, slices));
  WL_ASSIGN_OR_RETURN(HostMemory memory, HostMemoryFor("a copy of this rank's slices",
                                                       plan.file_bytes, plan.file_bytes));
  return std::shared_ptr<Mirror>(
      new Mirror(std::move(layout), std::move(plan), allow_overflow, std::move(memory)));
}

uint64_t Mirror::BeginFetch(uint64_t version) {
  const std::scoped_lock lock(mutex_);
  report_.Clear();
  if (std::exchange(version_, version) != version) {
    ++fetches_;
    arrivals_.clear();
  }
  for (const uint32_t index : arrivals_)
    report_.set_unchanged_bytes(report_.unchanged_bytes() + plan_.chunks[index].bytes);
  report_.set_bytes(report_.unchanged_bytes());
  is_fetching_ = true;
  arrived_.notify_all();
  return whole_version_;
}

void Mirror::EndFetch() {
  const std::scoped_lock lock(mutex_);
  is_fetching_ = false;
  if (arrivals_.size() == states_.size()) whole_version_ = version_;
  arrived_.notify_all();
}

std::vector<internal::WantedChunk> Mirror::Missing() {
  std::vector<bool> has_arrived(states_.size());
  std::unique_lock lock(mutex_);
  for (const uint32_t index : arrivals_) has_arrived[index] = true;
  lock.unlock();
  std::vector<internal::WantedChunk> missing;
  for (uint32_t index = 0; index < states_.size(); ++index) {
    if (has_arrived[index]) continue;
    internal::WantedChunk& wanted = missing.emplace_back(plan_.chunks[index].wanted);
    const std::scoped_lock own(LockOf(index));
    wanted.set_base_version(states_[index].version);
    wanted.set_base_hash(states_[index].hash);
  }
  return missing;
}

bool Mirror::Accept(const internal::UpdateReply::Chunk& sent, std::span<const std::byte> payload,
                    bool relayed) {
  const std::span<std::byte> bytes = BytesOf(sent.index());
  const bool is_delta = sent.encoding() == internal::UpdateReply::Chunk::DELTA;
  {
    const std::scoped_lock own(LockOf(sent.index()));
    const State base = std::exchange(states_[sent.index()], {});
    if (is_delta ? !ApplyDelta(payload, plan_.chunks[sent.index()].element_bytes, bytes)
                 : payload.size() != bytes.size())
      return false;
    if (!is_delta) std::ranges::copy(payload, bytes.begin());
    if (HashOfChunk(bytes) != sent.hash()) return false;
    State& state = states_[sent.index()] = {
        .version = version_, .hash = sent.hash(), .has_delta = is_delta, .base_hash = base.hash};
    if (is_delta) state.delta.assign(payload.begin(), payload.end());
  }
  const std::scoped_lock lock(mutex_);
  arrivals_.push_back(sent.index());
  report_.set_bytes(report_.bytes() + bytes.size());
  if (relayed) report_.set_relayed_bytes(report_.relayed_bytes() + bytes.size());
  if (!is_delta) {
    report_.set_whole_bytes(report_.whole_bytes() + bytes.size());
  } else if (payload.empty()) {
    report_.set_unchanged_bytes(report_.unchanged_bytes() + bytes.size());
  } else {
    report_.set_delta_bytes(report_.delta_bytes() + bytes.size());
  }
  arrived_.notify_all();
  return true;
}

bool Mirror::is_followed() {
  const std::scoped_lock lock(mutex_);
  return fetches_ <= followed_until_;
}

internal::UpdateReport Mirror::report() {
  const std::scoped_lock lock(mutex_);
  return report_;
}

absl::StatusOr<std::vector<uint32_t>> Mirror::AwaitArrivals(uint64_t fetch, size_t first,
                                                            const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  arrived_.wait_for(lock, stop, absl::ToChronoNanoseconds(kSignOfLife),
                    [&] { return fetches_ != fetch || !is_fetching_ || arrivals_.size() > first; });
  if (fetches_ != fetch || (!is_fetching_ && arrivals_.size() == first)) return NotRelayed();
  return std::vector(arrivals_.begin() + static_cast<ptrdiff_t>(first), arrivals_.end());
}

absl::Status Mirror::RelayChunk(uint64_t version, const internal::WantedChunk& wanted,
                                std::vector<std::byte>& buffer, MessageStream& stream) {
  std::unique_lock own(LockOf(wanted.index()));
  const State& state = states_[wanted.index()];
  if (state.version != version) return NotRelayed();
  const uint64_t hash = state.hash;
  const bool is_unchanged = wanted.base_version() != 0 && wanted.base_hash() == hash;
  const bool is_delta =
      wanted.base_version() != 0 && state.has_delta && wanted.base_hash() == state.base_hash;
  const std::span<const std::byte> payload =
      is_delta ? std::span<const std::byte>(state.delta) : BytesOf(wanted.index());
  buffer.assign(payload.begin(), is_unchanged ? payload.begin() : payload.end());
  own.unlock();
  return SendChunk(stream, wanted.index(), hash, is_unchanged || is_delta, buffer);
}

absl::Status Mirror::Relay(const internal::UpdateRequest::Pull& pull, MessageStream& stream) {
  std::unique_lock lock(mutex_);
  if (pull.view() != view_ || pull.version() != version_) return NotRelayed();
  const uint64_t fetch = fetches_;
  if (is_fetching_) followed_until_ = fetch + 1;
  lock.unlock();
  absl::flat_hash_map<uint32_t, const internal::WantedChunk*> unsent;
  for (const internal::WantedChunk& wanted : pull.chunks()) unsent[wanted.index()] = &wanted;
  std::vector<std::byte> buffer;
  absl::Time spoke = SteadyNow();
  for (size_t seen = 0; !unsent.empty();) {
    WL_ASSIGN_OR_RETURN(const std::vector<uint32_t> arrivals,
                        AwaitArrivals(fetch, seen, stream.stop()));
    seen += arrivals.size();
    for (const uint32_t index : arrivals) {
      if (const auto wanted = unsent.extract(index))
        WL_RETURN_IF_ERROR(RelayChunk(pull.version(), *wanted.mapped(), buffer, stream));
    }
    if (unsent.empty() || (SteadyNow() - spoke < kSignOfLife && !stream.stop().stop_requested()))
      continue;
    WL_RETURN_IF_ERROR(stream.Send(""));
    spoke = SteadyNow();
  }
  return absl::OkStatus();
}

}  // namespace weightlift
