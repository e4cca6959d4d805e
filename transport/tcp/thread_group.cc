#include "transport/tcp/thread_group.h"

#include <csignal>
#include <system_error>
#include <utility>

#include "base/no_thread.h"

namespace weightlift {

ThreadGroup::~ThreadGroup() {
  for (Member& member : members_) member.thread.request_stop();
}

absl::StatusOr<std::stop_source> ThreadGroup::Start(
    absl::AnyInvocable<void(const std::stop_token&)> work) {
  const std::scoped_lock lock(mutex_);
  members_.remove_if([](const Member& member) { return member.done.load(); });
  Member& member = members_.emplace_back();
  try {
    member.thread =
        std::jthread([&member, work = std::move(work)](const std::stop_token& stop) mutable {
          sigset_t broken_pipe;
          sigemptyset(&broken_pipe);
          sigaddset(&broken_pipe, SIGPIPE);
          pthread_sigmask(SIG_BLOCK, &broken_pipe, nullptr);
          std::exchange(work, nullptr)(stop);
          member.done = true;
        });
  } catch (const std::system_error& error) {
    members_.pop_back();
    return NoThread(error);
  }
  return member.thread.get_stop_source();
}

}  // namespace weightlift
