#include "python/engine/glue.h"

#include <chrono>
#include <future>
#include <system_error>
#include <thread>

#include "absl/strings/match.h"
#include "base/text.h"

namespace weightlift {
namespace {

constexpr absl::Duration kSignalInterval = absl::Milliseconds(50);

PyObject* ExceptionFor(const absl::Status& status) {
  switch (status.code()) {
    case absl::StatusCode::kInvalidArgument:
      return PyExc_ValueError;
    case absl::StatusCode::kNotFound:
      return PyExc_FileNotFoundError;
    case absl::StatusCode::kAlreadyExists:
      return PyExc_FileExistsError;
    case absl::StatusCode::kPermissionDenied:
    case absl::StatusCode::kUnauthenticated:
      return PyExc_PermissionError;
    case absl::StatusCode::kResourceExhausted:
      // The one supply other than memory that a load can run out of.
      return absl::StrContainsIgnoreCase(status.message(), "too many open files")
                 ? PyExc_OSError
                 : PyExc_MemoryError;
    case absl::StatusCode::kDataLoss:
      return PyExc_OSError;
    case absl::StatusCode::kDeadlineExceeded:
      return PyExc_TimeoutError;
    case absl::StatusCode::kUnavailable:
      return PyExc_ConnectionError;
    default:
      return PyExc_RuntimeError;
  }
}

template <typename T>
int ListArgument(PyObject* object, void* vector, int (*convert)(PyObject*, void*)) {
  PyObject* tuple = PySequence_Tuple(object);
  if (tuple == nullptr) return 0;
  auto& items = *static_cast<std::vector<T>*>(vector);
  items.resize(PyTuple_Size(tuple));
  int ok = 1;
  for (Py_ssize_t i = 0; ok != 0 && i < std::ssize(items); ++i) {
    ok = convert(PyTuple_GetItem(tuple, i), &items[i]);
  }
  Py_DECREF(tuple);
  return ok;
}

// Not with a destructor, since taking the GIL back may unwind the thread.
bool WithoutGil(absl::FunctionRef<bool()> body) {
  PyThreadState* state = PyEval_SaveThread();
  bool result = false;
  std::exception_ptr thrown;
  try {
    result = body();
  } catch (const std::exception&) {
    thrown = std::current_exception();
  }
  PyEval_RestoreThread(state);
  if (thrown != nullptr) std::rethrow_exception(thrown);
  return result;
}

// Ready once `work` has run and has been destroyed.
std::future<void> Detach(std::function<void()> work) {
  std::packaged_task<void()> task(
      [work = std::move(work)]() mutable { std::exchange(work, nullptr)(); });
  std::future<void> over = task.get_future();
  std::thread(std::move(task)).detach();
  return over;
}

bool IsOverWithin(const std::future<void>& over, absl::Duration time) {
  if (time != absl::InfiniteDuration()) {
    return over.wait_for(absl::ToChronoNanoseconds(time)) == std::future_status::ready;
  }
  over.wait();
  return true;
}

}  // namespace

std::nullptr_t RaiseStatus(const absl::Status& status) {
  if (PyObject* message = ToPython(Printable(status.message()))) {
    PyErr_SetObject(ExceptionFor(status), message);
    Py_DECREF(message);
  }
  return nullptr;
}

int PathArgument(PyObject* object, void* string) {
  PyObject* bytes = nullptr;
  if (PyUnicode_FSConverter(object, static_cast<void*>(&bytes)) == 0) return 0;
  *static_cast<std::string*>(string) = PyBytes_AsString(bytes);
  Py_DECREF(bytes);
  return 1;
}

int TextArgument(PyObject* object, void* string) {
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(object, &size);
  if (text == nullptr) return 0;
  static_cast<std::string*>(string)->assign(text, size);
  return 1;
}

int TextsArgument(PyObject* object, void* vector_of_string) {
  return ListArgument<std::string>(object, vector_of_string, TextArgument);
}

int NumberArgument(PyObject* object, void* uint64) {
  PyObject* index = PyNumber_Index(object);
  if (index == nullptr) return 0;
  *static_cast<uint64_t*>(uint64) = PyLong_AsUnsignedLongLong(index);
  Py_DECREF(index);
  if (PyErr_Occurred() == nullptr) return 1;
  PyErr_Clear();
  PyErr_Format(PyExc_ValueError, "%R is negative or too large", object);
  return 0;
}

int OptionalNumberArgument(PyObject* object, void* optional_uint64) {
  if (object == Py_None) return 1;
  return NumberArgument(object, &static_cast<std::optional<uint64_t>*>(optional_uint64)->emplace());
}

int NumbersArgument(PyObject* object, void* vector_of_uint64) {
  return ListArgument<uint64_t>(object, vector_of_uint64, NumberArgument);
}

PyObject* ToPython(std::string_view text) {
  return PyUnicode_DecodeUTF8(text.empty() ? "" : text.data(), std::ssize(text),
                              "backslashreplace");
}

PyObject* ToPython(std::span<const uint64_t> numbers) {
  PyObject* tuple = PyTuple_New(std::ssize(numbers));
  for (Py_ssize_t i = 0; tuple != nullptr && i < std::ssize(numbers); ++i) {
    PyObject* item = ToPython(numbers[i]);
    if (item == nullptr || PyTuple_SetItem(tuple, i, item) != 0) Py_CLEAR(tuple);
  }
  return tuple;
}

bool WaitWithoutGil(absl::FunctionRef<bool(absl::Duration)> is_over,
                    const std::function<bool()>& tick) {
  while (true) {
    const bool over = WithoutGil([&] { return is_over(kSignalInterval); });
    if (PyErr_CheckSignals() != 0 || (tick != nullptr && !tick())) return false;
    if (over) return true;
  }
}

bool RunAside(std::function<void(const std::stop_token&)> work, absl::Duration grace,
              const std::function<bool()>& tick) {
  std::stop_source stop;
  std::future<void> over =
      Detach([work = std::move(work), token = stop.get_token()] { work(token); });
  if (WaitWithoutGil([&](absl::Duration time) { return IsOverWithin(over, time); }, tick)) {
    over.get();
    return true;
  }
  WithoutGil([&] {
    stop.request_stop();
    return IsOverWithin(over, grace);
  });
  return false;
}

void DropAside(std::shared_ptr<const void> owner, absl::Duration grace) {
  if (owner == nullptr) return;
  WithoutGil([&] {
    try {
      return IsOverWithin(Detach([owner = std::move(owner)] {}), grace);
    } catch (const std::system_error&) {
      return true;  // With no thread to be had, it was destroyed on this one.
    }
  });
}

}  // namespace weightlift
