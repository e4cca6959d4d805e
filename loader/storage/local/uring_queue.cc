#include <liburing.h>

#include <cerrno>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "loader/storage/local/local_file.h"
#include "loader/storage/local/local_queues.h"

namespace weightlift {
namespace {

// The tag of a HugeFetch's madvise, which no read has.
constexpr int kFetchTag = -1;

// A ReadQueue on an io_uring of its own.
class UringQueue final : public ReadQueue {
 public:
  UringQueue(int depth, Fallbacks& fallbacks) : reads_(depth), fallbacks_(fallbacks) {}

  ~UringQueue() override {
    if (!open_) return;
    // The kernel writes to the caller's memory until each read is reaped.
    while (in_flight_ > 0) Reap();
    io_uring_queue_exit(&ring_);
  }

  // Returns 0 or a negated errno.
  int Open() {
    const int result = io_uring_queue_init(2 * reads_.size(), &ring_, 0);
    if (result < 0) return result;
    open_ = true;
    // A sandbox may let the ring be made and then refuse its use.
    io_uring_prep_nop(NewEntry(0));
    if (const int sent = Send(); sent < 0) return sent;
    return Reap().result;
  }

  absl::Status Submit(int tag, const File& file, Route route, uint64_t offset,
                      Scatter into) override {
    WL_ASSIGN_OR_RETURN(reads_[tag], LocalRead::Of(file, route, offset, into));
    const LocalRead& read = reads_[tag];
    if (const HugeFetch& fetch = read.fetch(); fetch.length() > 0) {
      io_uring_sqe* first = NewEntry(kFetchTag);
      io_uring_prep_madvise(first, fetch.address(), fetch.length(), HugeFetch::kAdvice);
      io_uring_sqe_set_flags(first, IOSQE_IO_HARDLINK);
    }
    io_uring_sqe* entry = NewEntry(tag);
    io_uring_prep_readv(entry, read.fd(), read.into().data(), read.into().size(), offset);
    // Many file systems would do a buffered read within the submitting call, one after another.
    if (!read.direct()) io_uring_sqe_set_flags(entry, IOSQE_ASYNC);
    if (const int sent = Send(); sent < 0) {
      return absl::UnavailableError(
          absl::StrCat("io_uring did not take a read of ", file.path(), ": ", ErrnoText(-sent)));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<int> Wait() override {
    Completion done = Reap();
    while (done.tag == kFetchTag) done = Reap();
    WL_RETURN_IF_ERROR(std::exchange(reads_[done.tag], {}).Complete(done.result, fallbacks_));
    return done.tag;
  }

 private:
  struct Completion {
    int tag;
    int result;
  };

  io_uring_sqe* NewEntry(int tag) {
    io_uring_sqe* entry = io_uring_get_sqe(&ring_);
    CHECK(entry != nullptr);
    io_uring_sqe_set_data64(entry, tag);
    return entry;
  }

  int Send() {
    while (io_uring_sq_ready(&ring_) > 0) {
      const int sent = io_uring_submit(&ring_);
      if (sent > 0) in_flight_ += sent;
      if (sent <= 0 && sent != -EINTR) return sent == 0 ? -EAGAIN : sent;
    }
    return 0;
  }

  Completion Reap() {
    CHECK_GT(in_flight_, 0);
    io_uring_cqe* entry = nullptr;
    int waited = -EINTR;
    while (waited == -EINTR || waited == -EAGAIN) waited = io_uring_wait_cqe(&ring_, &entry);
    CHECK_EQ(waited, 0) << "io_uring lost a read in flight";
    const Completion done{.tag = static_cast<int>(entry->user_data), .result = entry->res};
    io_uring_cqe_seen(&ring_, entry);
    --in_flight_;
    return done;
  }

  std::vector<LocalRead> reads_;
  Fallbacks& fallbacks_;
  io_uring ring_{};
  bool open_ = false;
  int in_flight_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ReadQueue>> NewUringQueue(int depth, Fallbacks& fallbacks) {
  auto queue = std::make_unique<UringQueue>(depth, fallbacks);
  if (const int result = queue->Open(); result < 0) {
    return absl::UnavailableError(ErrnoText(-result));
  }
  return queue;
}

}  // namespace weightlift
