// What _engine offers for loads within this process.
#include "base/status.h"
#include "base/text.h"
#include "python/engine/closable.h"
#include "python/engine/local_load.h"
#include "python/engine/tensor_stream.h"

namespace weightlift {
namespace {

using CheckpointObject = Boxed<std::shared_ptr<const LocalCheckpoint>>;
using StreamObject = Boxed<Closable<TensorStream>>;

// The options come one by one, since a process's first use of Protobuf's JSON takes a millisecond.
PyObject* NewCheckpoint(PyObject* arguments) {
  std::string path;
  v1::LoadSpec spec;
  int allow_trailing_bytes = 0;
  int allow_unversioned = 0;
  int allow_overflow = 0;
  std::optional<uint64_t> files;
  int accept_doubt = 0;
  if (PyArg_ParseTuple(arguments, "O&O&pO&|ppO&p", PathArgument, &path, TextArgument,
                       spec.mutable_variant(), &allow_trailing_bytes, TextArgument,
                       spec.mutable_dtype(), &allow_unversioned, &allow_overflow,
                       OptionalNumberArgument, &files, &accept_doubt) == 0) {
    return nullptr;
  }
  spec.set_allow_trailing_bytes(allow_trailing_bytes != 0);
  spec.set_allow_unversioned(allow_unversioned != 0);
  spec.set_allow_overflow(allow_overflow != 0);
  if (files.has_value()) spec.set_files(std::min<uint64_t>(*files, UINT32_MAX));
  std::optional<LocalCheckpoint> checkpoint = ResultOf(
      [=](const std::stop_token&) { return LocalCheckpoint::Read(path, spec, accept_doubt != 0); },
      absl::ZeroDuration());
  if (!checkpoint) return nullptr;
  return CheckpointObject::New(std::make_shared<const LocalCheckpoint>(*std::move(checkpoint)));
}

PyObject* Contents(PyObject* self, PyObject* /*arguments*/) {
  const LocalCheckpoint& checkpoint = *CheckpointObject::Of(self);
  size_t next = 0;
  PyObject* tensors = ListOf(checkpoint.scan->manifest.tensors(), [&](const StoredTensor& tensor) {
    return TupleOf(tensor.name, DTypeName(checkpoint.TypeOf(next++)),
                   std::span<const uint64_t>(tensor.shape));
  });
  if (tensors == nullptr) return nullptr;
  return TupleOf(tensors, ListOf(checkpoint.scan->warnings, [](const std::string& warning) {
                   return ToPython(Printable(warning));
                 }));
}

PyObject* DoubtMethod(PyObject* self, PyObject* /*arguments*/) {
  return ToPython(std::string(CheckpointObject::Of(self)->scan->doubt.message()));
}

PyObject* LoadMethod(PyObject* self, PyObject* arguments) {
  LocalLoad::Options options;
  if (PyArg_ParseTuple(arguments, "O&O&O&", TextArgument, &options.devices.emplace_back(),
                       OptionalNumberArgument, &options.staging_bytes, NumberArgument,
                       &options.alignment) == 0) {
    return nullptr;
  }
  using Loaded = std::pair<LocalLoad::Loaded, std::vector<std::string>>;
  const std::optional<Loaded> loaded = ResultOf(
      [options, checkpoint = CheckpointObject::Of(self)](
          const std::stop_token& stop) -> absl::StatusOr<Loaded> {
        WL_ASSIGN_OR_RETURN(const auto load, LocalLoad::Prepare(*checkpoint, options));
        WL_ASSIGN_OR_RETURN(LocalLoad::Loaded whole, load->RunWhole(stop));
        return Loaded(std::move(whole), load->fallbacks.notes());
      },
      kTimeToStop);
  return loaded ? TupleOf(loaded->first.tensors, loaded->first.warnings, loaded->second) : nullptr;
}

PyObject* FillMethod(PyObject* self, PyObject* arguments) {
  LocalLoad::Options options{.callers_memory = true};
  std::vector<Address> addresses;
  if (PyArg_ParseTuple(arguments, "O&O&O&", TextArgument, &options.devices.emplace_back(),
                       OptionalNumberArgument, &options.staging_bytes, NumbersArgument,
                       &addresses) == 0) {
    return nullptr;
  }
  using Notes = std::pair<std::vector<std::string>, std::vector<std::string>>;
  // The caller frees the memory once this returns, so the load is never left to end by itself.
  const std::optional<Notes> notes = ResultOf(
      [options, addresses, checkpoint = CheckpointObject::Of(self)](
          const std::stop_token& stop) -> absl::StatusOr<Notes> {
        WL_ASSIGN_OR_RETURN(const auto load, LocalLoad::Prepare(*checkpoint, options));
        WL_ASSIGN_OR_RETURN(std::vector<std::string> warnings, load->RunInto(addresses, stop));
        return Notes(std::move(warnings), load->fallbacks.notes());
      },
      absl::InfiniteDuration());
  return notes ? TupleOf(notes->first, notes->second) : nullptr;
}

PyObject* StreamMethod(PyObject* self, PyObject* arguments) {
  LocalLoad::Options options;
  uint64_t prefetch = 0;
  if (PyArg_ParseTuple(arguments, "O&O&O&O&", TextsArgument, &options.devices,
                       OptionalNumberArgument, &options.staging_bytes, NumberArgument,
                       &options.alignment, NumberArgument, &prefetch) == 0) {
    return nullptr;
  }
  auto stream = ResultOf(
      [options, prefetch, checkpoint = CheckpointObject::Of(self)](
          const std::stop_token&) -> absl::StatusOr<std::unique_ptr<TensorStream>> {
        WL_ASSIGN_OR_RETURN(auto load, LocalLoad::Prepare(*checkpoint, options));
        return TensorStream::Start(std::move(load), prefetch);
      },
      absl::ZeroDuration());
  return stream ? StreamObject::New({*std::move(stream), kTimeToStop}) : nullptr;
}

PyObject* NextTensor(PyObject* self, PyObject* /*arguments*/) {
  const std::shared_ptr<TensorStream> stream = StreamObject::Of(self).Use();
  if (stream == nullptr) return nullptr;
  std::optional<absl::StatusOr<LocalLoad::Loaded>> next;
  if (!WaitWithoutGil([&](absl::Duration time) {
        next = stream->Next(time);
        return next.has_value();
      })) {
    return nullptr;
  }
  return next->ok() ? TupleOf((*next)->tensors, (*next)->warnings) : RaiseStatus(next->status());
}

PyObject* CloseStream(PyObject* self, PyObject* /*arguments*/) {
  Closable<TensorStream>& stream = StreamObject::Of(self);
  std::vector<std::string> notes;
  if (stream.IsOpen()) notes = stream.Use()->fallbacks().notes();
  stream.Close();
  return ToPython(notes);
}

PyObject* AllocateFunction(PyObject* /*module*/, PyObject* arguments) {
  std::string device;
  std::vector<uint64_t> sizes;
  uint64_t alignment = 0;
  if (PyArg_ParseTuple(arguments, "O&O&O&", TextArgument, &device, NumbersArgument, &sizes,
                       NumberArgument, &alignment) == 0) {
    return nullptr;
  }
  const auto allocate = [=](const std::stop_token&) {
    return AllocateParts(device, sizes, alignment);
  };
  if (device.starts_with("cpu")) {  // Only a mapping, which is quicker than starting a thread.
    const auto parts = allocate({});
    return parts.ok() ? ToPython(*parts) : RaiseStatus(parts.status());
  }
  const auto parts = ResultOf(allocate, kTimeToStop);
  return parts ? ToPython(*parts) : nullptr;
}

PyObject* CheckHostRoomFunction(PyObject* /*module*/, PyObject* arguments) {
  uint64_t bytes = 0;
  if (PyArg_ParseTuple(arguments, "O&", NumberArgument, &bytes) == 0) return nullptr;
  const absl::Status room = CheckRoom({}, 0, bytes);
  return room.ok() ? Py_NewRef(Py_None) : RaiseStatus(room);
}

PyObject* FreeBytesFunction(PyObject* /*module*/, PyObject* arguments) {
  std::string device;
  if (PyArg_ParseTuple(arguments, "O&", TextArgument, &device) == 0) return nullptr;
  const std::optional<uint64_t> bytes =
      ResultOf([=](const std::stop_token&) { return FreeBytesOn(device); }, kTimeToStop);
  return bytes ? ToPython(*bytes) : nullptr;
}

}  // namespace

int OptionalCheckpointArgument(PyObject* object, void* shared_local_checkpoint) {
  if (object == Py_None) return 1;
  if (Py_TYPE(object) != CheckpointObject::type) {
    PyErr_SetString(PyExc_TypeError, "expected a Checkpoint or None");
    return 0;
  }
  *static_cast<std::shared_ptr<const LocalCheckpoint>*>(shared_local_checkpoint) =
      CheckpointObject::Of(object);
  return 1;
}

bool AddLoading(PyObject* module) {
  static PyMethodDef functions[] = {MethodOf<CheckHostRoomFunction>("check_host_room"),
                                    MethodOf<FreeBytesFunction>("free_bytes"),
                                    MethodOf<AllocateFunction>("allocate"),
                                    {}};
  static PyMethodDef checkpoint_methods[] = {
      MethodOf<Contents>("contents"),   MethodOf<DoubtMethod>("doubt"),
      MethodOf<LoadMethod>("load"),     MethodOf<FillMethod>("fill"),
      MethodOf<StreamMethod>("stream"), {}};
  static PyMethodDef stream_methods[] = {
      MethodOf<NextTensor>("next"), MethodOf<CloseStream>("close"), {}};
  return PyModule_AddFunctions(module, functions) == 0 &&
         CheckpointObject::Define(
             module, "weightlift._engine.Checkpoint",
             {ConstructorOf<NewCheckpoint>(), {Py_tp_methods, checkpoint_methods}}) &&
         StreamObject::Define(module, "weightlift._engine.Stream",
                              {{Py_tp_methods, stream_methods}}, Closable<TensorStream>::Delete);
}

}  // namespace weightlift
