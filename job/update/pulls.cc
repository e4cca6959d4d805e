#include "job/update/pulls.h"

#include <algorithm>
#include <map>
#include <new>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "base/parallel.h"
#include "base/status.h"
#include "loader/checkpoint/messages.h"

namespace weightlift {
namespace {

constexpr size_t kMostConnections = 8;
// One connection is as fast as one core encrypts, so a large pull takes several.
constexpr uint64_t kLeastBytesOfAConnection = 128 * kMiB;

constexpr double kRateOfAQuickConnection = 150e6;
constexpr absl::Duration kQuickTask = absl::Milliseconds(30);

}  // namespace

Pulls::Pulls(Mirror& mirror, uint64_t version, std::string relay, uint32_t first_rank,
             std::atomic<uint64_t>& received)
    : mirror_(mirror), relay_(std::move(relay)), received_(received) {
  const uint64_t lanes = std::clamp<uint64_t>(mirror.plan().chunk_bytes / kLeastBytesOfAConnection,
                                              1, std::min<size_t>(UsableCores(), kMostConnections));
  const size_t ranks = relay_.empty() ? mirror.layout().ranks.size() : 1;
  std::map<std::pair<uint64_t, uint64_t>, Task> tasks;
  for (internal::WantedChunk& wanted : mirror.Missing()) {
    const uint32_t rank = relay_.empty() ? mirror.plan().chunks[wanted.index()].rank : 0;
    Task& task = tasks[{(rank + ranks - first_rank % ranks) % ranks,
                        wanted.index() % CeilDiv(lanes, ranks)}];
    if (task.address.empty()) task.address = relay_.empty() ? mirror.layout().ranks[rank] : relay_;
    *task.request.mutable_pull()->add_chunks() = std::move(wanted);
  }
  const std::scoped_lock lock(mutex_);
  for (auto& [key, task] : tasks) {
    task.request.mutable_pull()->set_version(version);
    task.request.mutable_pull()->set_view(mirror.view());
    task.request.mutable_pull()->set_allow_overflow(mirror.allow_overflow());
    waiting_.push_back(std::move(task));
  }
  unfinished_ = waiting_.size();
  AddThreadsUpTo(is_sparing_ && relay_.empty() ? 1 : kMostConnections);
}

void Pulls::AddThreadsUpTo(size_t count) {
  for (size_t idle = waiting_.size(); idle > 0 && started_ < std::min(count, kMostConnections);
       --idle, ++started_) {
    error_.Update(threads_.Start(std::bind_front(&Pulls::Work, this)).status());
  }
}

void Pulls::Work(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (!waiting_.empty() && error_.ok()) {
    const Task task = std::move(waiting_.front());
    waiting_.pop_front();
    lock.unlock();
    const absl::Time began = SteadyNow();
    absl::Status status;
    try {
      status = OfPublisher(Run(task, stop), task.address);
    } catch (const std::bad_alloc&) {
      status = absl::ResourceExhaustedError("the update is out of host memory");
    }
    lock.lock();
    error_.Update(status);
    --unfinished_;
    has_quick_task_ = has_quick_task_ || SteadyNow() - began < kQuickTask;
    ended_.notify_all();
  }
}

absl::Status Pulls::Overflow(uint32_t index) const {
  const StoredTensor& tensor =
      mirror_.layout().manifest.tensors()[mirror_.plan().chunks[index].tensor];
  return Refusal("the cast of ", Quote(tensor.name),
                 " makes finite values infinite; use a wider dtype, or pass allow_overflow=True");
}

absl::Status Pulls::Run(const Task& task, const std::stop_token& stop) {
  WL_ASSIGN_OR_RETURN(const auto stream, MessageStream::Dial(task.address, stop, &received_));
  WL_RETURN_IF_ERROR(stream->Send(task.request.SerializeAsString()));
  absl::flat_hash_set<uint32_t> awaited;
  for (const internal::WantedChunk& wanted : task.request.pull().chunks())
    awaited.insert(wanted.index());
  std::vector<std::byte> buffer(kUpdateChunkBytes);
  while (!awaited.empty()) {
    WL_ASSIGN_OR_RETURN(const internal::UpdateReply reply, NextReply(*stream));
    if (reply.has_overflow() && awaited.contains(reply.overflow()))
      return Overflow(reply.overflow());
    if (!reply.has_chunk() || awaited.erase(reply.chunk().index()) == 0)
      return absl::DataLossError("a reply is garbled");
    const std::span<std::byte> payload = std::span(buffer).first(reply.chunk().bytes());
    WL_RETURN_IF_ERROR(stream->Read(payload));
    mirror_.Accept(reply.chunk(), payload, /*relayed=*/!relay_.empty());
  }
  return absl::OkStatus();
}

std::optional<absl::Status> Pulls::Await(absl::Duration time, const std::stop_token& stop) {
  const auto has_ended = [&] { return unfinished_ == 0 || !error_.ok(); };
  std::unique_lock lock(mutex_);
  ended_.wait_for(lock, stop, absl::ToChronoNanoseconds(time), [&] {
    return has_ended() || (has_quick_task_ && started_ < kMostConnections && !waiting_.empty());
  });
  if (has_ended()) return error_;
  const double rate = static_cast<double>(mirror_.report().bytes() - bytes_before_) /
                      absl::ToDoubleSeconds(SteadyNow() - began_);
  AddThreadsUpTo(has_quick_task_ ? kMostConnections
                                 : 1 + static_cast<size_t>(rate / kRateOfAQuickConnection));
  return std::nullopt;
}

}  // namespace weightlift
