// _engine.Buffer, and its export through DLPack.
#include <dlpack/dlpack.h>
#include "python/engine/glue.h"

#include <array>
#include <bit>
#include <type_traits>

#include "absl/container/inlined_vector.h"

namespace weightlift {
namespace {

// Bytes, seen as a row-major array.
struct ArrayView {
  HeldBytes bytes;
  DLDevice device;
  DLDataType dtype;
  absl::InlinedVector<int64_t, 4> shape;
};

using BufferObject = Boxed<ArrayView>;

// What a consumer holds. It has no Python object in it, so its deleter needs no interpreter.
template <typename Managed>
struct ExportedArray {
  static constexpr bool kVersioned = std::is_same_v<Managed, DLManagedTensorVersioned>;
  static constexpr const char* kName = kVersioned ? "dltensor_versioned" : "dltensor";

  explicit ExportedArray(ArrayView exported) : view(std::move(exported)), strides(view.shape) {
    int64_t stride = 1;
    for (size_t i = strides.size(); i-- > 0; stride *= view.shape[i]) strides[i] = stride;
    managed.dl_tensor = {.data = std::bit_cast<void*>(view.bytes.address),
                         .device = view.device,
                         .ndim = static_cast<int32_t>(view.shape.size()),
                         .dtype = view.dtype,
                         .shape = view.shape.data(),
                         .strides = strides.data()};
    managed.manager_ctx = this;
    managed.deleter = [](Managed* self) { delete static_cast<ExportedArray*>(self->manager_ctx); };
    if constexpr (kVersioned) {
      managed.version = {.major = DLPACK_MAJOR_VERSION, .minor = DLPACK_MINOR_VERSION};
      managed.flags = view.bytes.read_only ? DLPACK_FLAG_BITMASK_READ_ONLY : 0;
    }
  }

  static PyObject* Capsule(const ArrayView& view) {
    auto* exported = new ExportedArray(view);
    PyObject* capsule = PyCapsule_New(&exported->managed, kName, [](PyObject* self) {
      // A consumer that has taken it over has renamed it.
      if (PyCapsule_IsValid(self, kName) == 0) return;
      auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(self, kName));
      unused->deleter(unused);
    });
    if (capsule == nullptr) delete exported;
    return capsule;
  }

  ArrayView view;
  absl::InlinedVector<int64_t, 4> strides;
  Managed managed{};  // NOLINT(bugprone-invalid-enum-default-initialization): set on construction.
};

PyObject* ViewMethod(PyObject* self, PyObject* arguments) {
  ArrayView view = BufferObject::Of(self);
  std::vector<uint64_t> shape;
  int device_id = -1;
  if (PyArg_ParseTuple(arguments, "bbO&|i", &view.dtype.code, &view.dtype.bits, NumbersArgument,
                       &shape, &device_id) == 0) {
    return nullptr;
  }
  uint64_t bits = view.dtype.bits;
  bool overflow = false;
  for (const uint64_t size : shape) overflow |= __builtin_mul_overflow(bits, size, &bits);
  if (overflow || view.dtype.bits == 0 || bits != 8 * view.bytes.size) {
    return RaiseStatus(absl::InvalidArgumentError("that array is not of the buffer's size"));
  }
  view.shape.assign(shape.begin(), shape.end());
  if (device_id >= 0 && view.device.device_type == kDLCPU) view.device.device_id = device_id;
  return BufferObject::New(std::move(view));
}

// No stream has to wait, since the bytes are there before a buffer is handed out.
PyObject* Dlpack(PyObject* self, PyObject* arguments, PyObject* keywords) {
  static auto names =
      std::to_array<const char*>({"stream", "max_version", "dl_device", "copy", nullptr});
  PyObject* stream = Py_None;
  PyObject* max_version = Py_None;
  PyObject* device = Py_None;
  PyObject* copy = Py_None;
  if (PyArg_ParseTupleAndKeywords(arguments, keywords, "|$OOOO", const_cast<char**>(names.data()),
                                  &stream, &max_version, &device, &copy) == 0) {
    return nullptr;
  }
  const ArrayView& view = BufferObject::Of(self);
  const auto read_pair = [](PyObject* pair, std::pair<int, int>& into) {
    return pair == Py_None || PyArg_Parse(pair, "(ii)", &into.first, &into.second) != 0;
  };
  const std::pair<int, int> own(view.device.device_type, view.device.device_id);
  std::pair<int, int> wanted = own;
  std::pair<int, int> version;
  if (!read_pair(device, wanted) || !read_pair(max_version, version)) return nullptr;
  if (copy == Py_True || wanted != own) {
    PyErr_SetString(PyExc_BufferError, "a buffer is exported only in place, on its own device");
    return nullptr;
  }
  return version.first >= DLPACK_MAJOR_VERSION
             ? ExportedArray<DLManagedTensorVersioned>::Capsule(view)
             : ExportedArray<DLManagedTensor>::Capsule(view);
}

PyObject* DlpackDevice(PyObject* self, PyObject* /*arguments*/) {
  const DLDevice device = BufferObject::Of(self).device;
  return Py_BuildValue("(ii)", static_cast<int>(device.device_type), device.device_id);
}

const HeldBytes& BytesOf(PyObject* self) { return BufferObject::Of(self).bytes; }

}  // namespace

PyObject* ToPython(HeldBytes bytes) {
  const DLDevice device = bytes.device.kind == DeviceKind::kCuda
                              ? DLDevice{.device_type = kDLCUDA, .device_id = bytes.device.number}
                              : DLDevice{.device_type = kDLCPU, .device_id = 0};
  const auto size = static_cast<int64_t>(bytes.size);
  return BufferObject::New({.bytes = std::move(bytes),
                            .device = device,
                            .dtype = {.code = kDLUInt, .bits = 8, .lanes = 1},
                            .shape = {size}});
}

bool AddBuffer(PyObject* module) {
  const PyCFunctionWithKeywords dlpack = Guarded<Dlpack>;
  const auto untyped = reinterpret_cast<void (*)()>(dlpack);
  static PyMethodDef methods[] = {
      MethodOf<ViewMethod>("view"),
      MethodOf<DlpackDevice>("__dlpack_device__"),
      {"__dlpack__", reinterpret_cast<PyCFunction>(untyped), METH_VARARGS | METH_KEYWORDS},
      {}};
  static PyGetSetDef properties[] = {
      {"address", [](PyObject* self, void*) { return ToPython(BytesOf(self).address); }},
      {"nbytes", [](PyObject* self, void*) { return ToPython(BytesOf(self).size); }},
      {"device", [](PyObject* self, void*) { return ToPython(BytesOf(self).device.ToString()); }},
      {"read_only", [](PyObject* self, void*) { return PyBool_FromLong(BytesOf(self).read_only); }},
      {}};
  return BufferObject::Define(module, "weightlift._engine.Buffer",
                              {{Py_tp_methods, methods}, {Py_tp_getset, properties}});
}

}  // namespace weightlift
