#include "job/grpc/follower_end.h"

#include <utility>

#include "base/status.h"

namespace weightlift {

FollowerEnd::FollowerEnd(Endpoint leader, const Waker& waker)
    : waker_(waker), thread_([this, leader = std::move(leader)](const std::stop_token& stop) {
        absl::Status ended = Serve(leader, stop);
        const std::scoped_lock lock(mutex_);
        ended_ = std::move(ended);
        waker_.Wake();
      }) {}

absl::Status FollowerEnd::Serve(const Endpoint& leader, const std::stop_token& stop) {
  WL_ASSIGN_OR_RETURN(auto stream, CoordinatorStream::Open(leader, waker_, stop));
  std::unique_lock lock(mutex_);
  stream_ = std::move(stream);
  waker_.Wake();  // The stream may have ended already.
  while (changed_.wait(lock, stop, [&] { return broken_ || !unsent_.empty(); }) && !broken_) {
    const internal::WorkerMessage message = std::move(unsent_.front());
    unsent_.pop_front();
    lock.unlock();
    stream_->Send(message);
    lock.lock();
  }
  lock.unlock();
  return stream_->Close();
}

void FollowerEnd::Send(const internal::WorkerMessage& message) {
  const std::scoped_lock lock(mutex_);
  // Each state is whole, so states do not pile up. Only a connection's first has the histories.
  if (message.has_state() && unsent_.size() > 1 && unsent_.back().has_state() &&
      unsent_.back().state().histories().empty()) {
    unsent_.pop_back();
  }
  unsent_.push_back(message);
  changed_.notify_one();
}

std::optional<absl::Status> FollowerEnd::Receive(Commands& commands) {
  const std::scoped_lock lock(mutex_);
  if (stream_ == nullptr) return ended_;
  broken_ = !stream_->Receive(commands);
  registered_ = registered_ || !commands.empty();
  std::erase_if(commands, [&](const auto& command) {
    return broken_ || command->action_case() == internal::Command::ACTION_NOT_SET;
  });
  if (broken_) changed_.notify_one();
  return ended_;
}

}  // namespace weightlift
