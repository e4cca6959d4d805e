#include <sys/mman.h>
#include <sys/uio.h>

#include <cerrno>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "base/status.h"
#include "loader/storage/local/local_file.h"
#include "loader/storage/local/local_queues.h"

namespace weightlift {
namespace {

// A ReadQueue that runs each read as a blocking call on a thread of its own.
class ThreadQueue final : public ReadQueue {
 public:
  ThreadQueue(int depth, Fallbacks& fallbacks) : slots_(depth), fallbacks_(fallbacks) {}

  absl::Status Submit(int tag, const File& file, Route route, uint64_t offset,
                      Scatter into) override {
    WL_ASSIGN_OR_RETURN(LocalRead prepared, LocalRead::Of(file, route, offset, into));
    // A thread costs microseconds to start, and a cold read takes milliseconds.
    const auto work = [this, tag, read = std::move(prepared)] {
      madvise(read.fetch().address(), read.fetch().length(), HugeFetch::kAdvice);
      const ssize_t got =
          preadv(read.fd(), read.into().data(), static_cast<int>(read.into().size()),
                 static_cast<off_t>(read.offset()));
      absl::Status status = read.Complete(got < 0 ? -errno : got, fallbacks_);
      const std::scoped_lock lock(mutex_);
      done_.emplace_back(tag, std::move(status));
      finished_.notify_one();
    };
    try {
      slots_[tag] = std::jthread(work);
    } catch (const std::system_error&) {
      work();  // At the limit on threads.
    }
    return absl::OkStatus();
  }

  absl::StatusOr<int> Wait() override {
    std::unique_lock lock(mutex_);
    finished_.wait(lock, [&] { return !done_.empty(); });
    auto [tag, status] = std::move(done_.front());
    done_.pop_front();
    WL_RETURN_IF_ERROR(status);
    return tag;
  }

  ~ThreadQueue() override { slots_.clear(); }

 private:
  std::vector<std::jthread> slots_;
  Fallbacks& fallbacks_;
  std::mutex mutex_;
  std::condition_variable finished_;
  std::deque<std::pair<int, absl::Status>> done_;
};

}  // namespace

std::unique_ptr<ReadQueue> NewThreadQueue(int depth, Fallbacks& fallbacks) {
  return std::make_unique<ThreadQueue>(depth, fallbacks);
}

}  // namespace weightlift
