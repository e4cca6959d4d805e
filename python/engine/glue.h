// Between C++ and CPython's limited API. All of it needs the GIL. A null or false result means that
// a Python exception is set.
#pragma once

// One binary serves every Python from 3.10 on.
// NOLINTNEXTLINE(readability-identifier-naming)
#define Py_LIMITED_API 0x030A0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <algorithm>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <new>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/fork_lock.h"
#include "python/engine/memory.h"

namespace weightlift {

class Checkpoint;

// Sets the built-in exception that fits the code, with the status's message.
std::nullptr_t RaiseStatus(const absl::Status& status);

// Converters for "O&".
int PathArgument(PyObject* object, void* string);
int TextArgument(PyObject* object, void* string);
int TextsArgument(PyObject* object, void* vector_of_string);
int NumberArgument(PyObject* object, void* uint64);
int OptionalNumberArgument(PyObject* object, void* optional_uint64);
int NumbersArgument(PyObject* object, void* vector_of_uint64);
int CheckpointArgument(PyObject* object, void* shared_checkpoint);

// New references. A span becomes a tuple, and a vector a list.
inline PyObject* ToPython(PyObject* stolen) { return stolen; }
inline PyObject* ToPython(uint64_t number) { return PyLong_FromUnsignedLongLong(number); }
PyObject* ToPython(std::string_view text);
PyObject* ToPython(std::span<const uint64_t> numbers);
PyObject* ToPython(HeldBytes bytes);
PyObject* ToPython(Checkpoint checkpoint);

template <typename Items, typename Convert>
PyObject* ListOf(const Items& items, Convert convert) {
  PyObject* list = PyList_New(std::ssize(items));
  for (Py_ssize_t i = 0; list != nullptr && i < std::ssize(items); ++i) {
    PyObject* item = convert(items[i]);
    if (item == nullptr || PyList_SetItem(list, i, item) != 0) Py_CLEAR(list);
  }
  return list;
}

template <typename T>
PyObject* ToPython(const std::vector<T>& items) {
  return ListOf(items, [](const T& item) { return ToPython(item); });
}

template <typename... Items>
PyObject* TupleOf(const Items&... items) {
  return Py_BuildValue(("(" + std::string(sizeof...(items), 'N') + ")").c_str(),
                       ToPython(items)...);
}

// Keeps C++ exceptions out of the interpreter. It must not catch everything: at exit, Python ends
// a daemon thread by unwinding it.
template <auto Function, typename... Arguments>
PyObject* Guarded(Arguments... arguments) {
  try {
    if (ForkLock::WasOverrun()) {
      return RaiseStatus(
          absl::FailedPreconditionError("this process was forked while another thread was stuck in "
                                        "weightlift; spawn it instead"));
    }
    return Function(arguments...);
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (const std::exception& error) {
    return RaiseStatus(absl::InternalError(error.what()));
  }
}

// An entry for a function of self and a tuple of arguments.
template <auto Function>
constexpr PyMethodDef MethodOf(const char* name) {
  return {name, Guarded<Function, PyObject*, PyObject*>, METH_VARARGS, nullptr};
}

// The Python objects of one type, each of which holds a T.
template <typename T>
struct Boxed {
  PyObject base;
  T value;

  static inline PyTypeObject* type = nullptr;

  static T& Of(PyObject* self) { return reinterpret_cast<Boxed*>(self)->value; }

  static PyObject* New(T value) {
    PyObject* self = PyType_GenericAlloc(type, 0);
    if (self != nullptr) std::construct_at(&Of(self), std::move(value));
    return self;
  }

  static void Delete(PyObject* self) {
    std::destroy_at(&Of(self));
    PyObject_Free(self);
    Py_DECREF(reinterpret_cast<PyObject*>(type));
  }

  // Python can make one only if `slots` has a Py_tp_new.
  static bool Define(PyObject* module, const char* name, std::vector<PyType_Slot> slots,
                     destructor destroy = Delete) {
    unsigned flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE;
    if (std::ranges::count(slots, Py_tp_new, &PyType_Slot::slot) == 0) {
      flags |= Py_TPFLAGS_DISALLOW_INSTANTIATION;
    }
    slots.push_back({Py_tp_dealloc, reinterpret_cast<void*>(destroy)});
    slots.push_back({});
    PyType_Spec spec{name, sizeof(Boxed), 0, flags, slots.data()};
    type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
    return type != nullptr && PyModule_AddType(module, type) == 0;
  }
};

// The slot for a constructor, which is a function of a tuple of arguments.
template <PyObject* (*Function)(PyObject*)>
PyType_Slot ConstructorOf() {
  const newfunc make = [](PyTypeObject*, PyObject* arguments, PyObject* keywords) -> PyObject* {
    if (keywords == nullptr || PyDict_Size(keywords) == 0) return Guarded<Function>(arguments);
    PyErr_SetString(PyExc_TypeError, "the engine takes its arguments by position");
    return nullptr;
  };
  return {Py_tp_new, reinterpret_cast<void*>(make)};
}

// Calls `is_over`, which waits up to the given time, without the GIL until it is true. In between
// it runs Python's signal handlers and `tick`, if that is set, and gives up if either raises.
bool WaitWithoutGil(absl::FunctionRef<bool(absl::Duration)> is_over,
                    const std::function<bool()>& tick = nullptr);

// How long work that has been told to stop gets to do so. A read from a dead server never returns,
// and must not take Ctrl-C with it.
inline constexpr absl::Duration kTimeToStop = absl::Seconds(2);

// Runs `work` on a thread of its own, and waits as above. On giving up it requests a stop, waits
// for `grace`, and then leaves the thread to end by itself, so `work` owns all that it uses.
bool RunAside(std::function<void(const std::stop_token&)> work, absl::Duration grace,
              const std::function<bool()>& tick = nullptr);

// Lets go of what may take a while to destroy, and waits up to `grace` for that without the GIL.
void DropAside(std::shared_ptr<const void> owner, absl::Duration grace);

// RunAside for work that gives a StatusOr, whose error is raised.
template <typename Work>
auto ResultOf(Work work, absl::Duration grace, const std::function<bool()>& tick = nullptr) {
  using Result = std::invoke_result_t<Work, std::stop_token>;
  auto result = std::make_shared<Result>();
  auto fill = [result, work = std::move(work)](const std::stop_token& stop) {
    *result = work(stop);
  };
  std::optional<typename Result::value_type> value;
  if (!RunAside(std::move(fill), grace, tick)) {
    // The work may be over already, and its result have threads of its own that are stuck.
    DropAside(std::move(result), grace);
  } else if (result->ok()) {
    value = *std::move(*result);
  } else {
    RaiseStatus(result->status());
  }
  return value;
}

// Checkpoint.stream.
PyObject* StartStream(PyObject* checkpoint, PyObject* arguments);

// The fast paths that the system refused, and the report as JSON if that is wanted, or else "".
PyObject* NotesOf(const v1::Report& report, bool wants_json);

// Each adds its part of the module.
bool AddBuffer(PyObject* module);
bool AddLoading(PyObject* module);
bool AddStream(PyObject* module);
bool AddFillJob(PyObject* module);
bool AddSave(PyObject* module);
bool AddUpdate(PyObject* module);
bool AddAttach(PyObject* module);
bool AddRequests(PyObject* module);

}  // namespace weightlift
