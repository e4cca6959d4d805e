#pragma once

#include <unistd.h>
#include "python/engine/glue.h"

#include <memory>
#include <utility>

namespace weightlift {

// The value of a Python object that has threads: it can be closed, and is of no use after a fork.
template <typename T>
class Closable {
 public:
  // Closing waits up to `grace` for the destructor.
  Closable(std::shared_ptr<T> value, absl::Duration grace)
      : value_(value.get()), owner_(KeptFromChildren(std::move(value))), grace_(grace) {}

  // Null, with an exception set, if it cannot be used.
  std::shared_ptr<T> Use() const {
    if (IsOpen()) return {owner_, value_};
    return RaiseStatus(absl::FailedPreconditionError(
        owner_ == nullptr ? "it has been closed" : "it cannot be used in a forked child"));
  }

  bool IsOpen() const { return owner_ != nullptr && getpid() == maker_; }

  void Close() {
    if (IsOpen()) DropAside(std::move(owner_), grace_);
  }

  // For Py_tp_dealloc.
  static void Delete(PyObject* self) {
    Boxed<Closable>::Of(self).Close();
    Boxed<Closable>::Delete(self);
  }

 private:
  T* value_;
  std::shared_ptr<const void> owner_;
  absl::Duration grace_;
  pid_t maker_ = getpid();
};

}  // namespace weightlift
