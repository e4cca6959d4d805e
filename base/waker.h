#pragma once

#include <poll.h>
#include <sys/eventfd.h>

#include "absl/log/check.h"
#include "absl/time/time.h"
#include "base/descriptor.h"

namespace weightlift {

// An eventfd with which any thread, or a signal handler, ends one thread's wait. A wake that comes
// before the wait stays pending.
class Waker {
 public:
  Waker() : fd_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) { CHECK(fd_.valid()); }
  // From an eventfd that does not block.
  explicit Waker(Descriptor event) : fd_(std::move(event)) {}

  void Wake() const { eventfd_write(fd_.get(), 1); }

  void Wait(absl::Duration timeout) const {
    pollfd woken{.fd = fd_.get(), .events = POLLIN};
    const timespec limit = absl::ToTimespec(timeout);
    eventfd_t count = 0;
    if (ppoll(&woken, 1, &limit, nullptr) > 0) eventfd_read(fd_.get(), &count);
  }

  // Readable while a wake is pending.
  int fd() const { return fd_.get(); }

 private:
  Descriptor fd_;
};

}  // namespace weightlift
