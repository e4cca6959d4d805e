#include "loader/storage/local/handle_keeper.h"

#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <deque>
#include <utility>

#include "absl/base/no_destructor.h"
#include "base/fork_lock.h"
#include "base/status.h"

namespace weightlift {
namespace {

// How many descriptors are left for sockets, shared memory and the reads in flight, where the limit
// is at least twice that.
constexpr uint64_t kReservedDescriptors = 1024;
constexpr uint64_t kMaxRecentHandles = 32;

// How many of the process's files stay open.
std::atomic<uint64_t> kept_files = 0;

uint64_t DescriptorLimit() {
  rlimit limit{};
  return getrlimit(RLIMIT_NOFILE, &limit) == 0 ? limit.rlim_cur : kReservedDescriptors;
}

// Counts one more file as kept, if there is room for both of its descriptors.
bool TakeRoom(int fd) {
  const uint64_t limit = DescriptorLimit();
  const uint64_t reserve = std::min(limit / 2, kReservedDescriptors);
  const uint64_t files = ++kept_files;
  // A new descriptor has the lowest free number, which shows what the rest of the program holds.
  if (2 * files <= limit - reserve && fd + files <= limit - reserve / 2) return true;
  --kept_files;
  return false;
}

// The handles that were opened last, of the files that do not stay open. They spare a file that is
// being read an open for each block. Closing may wait for a server, so it is done outside the lock.
class RecentHandles {
 public:
  static RecentHandles& OfProcess() {
    static absl::NoDestructor<RecentHandles> recent;
    return *recent;
  }

  void Add(HandleKeeper::Handle handle) {
    const uint64_t most = std::clamp<uint64_t>(DescriptorLimit() / 32, 1, kMaxRecentHandles);
    HandleKeeper::Handle oldest;
    const ForkLock fork_lock;
    const std::scoped_lock lock(mutex_);
    handles_.push_back(std::move(handle));
    if (handles_.size() <= most) return;
    oldest = std::move(handles_.front());
    handles_.pop_front();
  }

  void Remove(const HandleKeeper::Handle& handle) {
    const ForkLock fork_lock;
    const std::scoped_lock lock(mutex_);
    std::erase(handles_, handle);
  }

 private:
  std::mutex mutex_;
  std::deque<HandleKeeper::Handle> handles_;
};

}  // namespace

HandleKeeper::HandleKeeper(const Handle& first) : latest_(first) {
  if (TakeRoom(first->fd())) {
    kept_ = first;
  } else {
    RecentHandles::OfProcess().Add(first);
  }
}

HandleKeeper::~HandleKeeper() {
  if (stays_open()) {
    --kept_files;
  } else if (const Handle handle = latest_.lock()) {
    RecentHandles::OfProcess().Remove(handle);
  }
}

absl::StatusOr<HandleKeeper::Handle> HandleKeeper::Get(
    absl::FunctionRef<absl::StatusOr<Handle>()> reopen) const {
  if (stays_open()) return kept_;
  const std::scoped_lock lock(mutex_);
  if (Handle handle = latest_.lock()) return handle;
  WL_ASSIGN_OR_RETURN(Handle handle, reopen());
  latest_ = handle;
  RecentHandles::OfProcess().Add(handle);
  return handle;
}

}  // namespace weightlift
