// _engine.Stream.
#include "python/engine/closable.h"
#include "python/engine/tensor_stream.h"

namespace weightlift {
namespace {

using StreamObject = Boxed<Closable<TensorStream>>;

PyObject* DueMethod(PyObject* self, PyObject* arguments) {
  int asking = 0;
  if (PyArg_ParseTuple(arguments, "p", &asking) == 0) return nullptr;
  const std::shared_ptr<TensorStream> stream = StreamObject::Of(self).Use();
  if (stream == nullptr) return nullptr;
  const TensorStream::Due due = stream->DueNow(asking != 0);
  return TupleOf(uint64_t{due.required}, uint64_t{due.wanted});
}

PyObject* ProvideMethod(PyObject* self, PyObject* arguments) {
  std::vector<Address> addresses;
  int last_of_room = 0;
  if (PyArg_ParseTuple(arguments, "O&p", NumbersArgument, &addresses, &last_of_room) == 0)
    return nullptr;
  const std::shared_ptr<TensorStream> stream = StreamObject::Of(self).Use();
  if (stream == nullptr) return nullptr;
  stream->Provide(addresses, last_of_room != 0);
  return Py_NewRef(Py_None);
}

PyObject* NextTensor(PyObject* self, PyObject* /*arguments*/) {
  const std::shared_ptr<TensorStream> stream = StreamObject::Of(self).Use();
  if (stream == nullptr) return nullptr;
  const bool allocates = !stream->callers_memory() && stream->DueNow(/*asking=*/true).wanted > 0;
  std::optional<absl::StatusOr<TensorStream::Item>> next;
  // Most small tensors are there already, and take less time than handing over the GIL would.
  if (!allocates) next = stream->Next(absl::ZeroDuration());
  if (!next.has_value() && !WaitWithoutGil([&](absl::Duration time) {
        const absl::Status room =
            allocates ? stream->AllocateDue(/*asking=*/true) : absl::OkStatus();
        next = room.ok() ? stream->Next(time) : room;
        return next.has_value();
      })) {
    return nullptr;
  }
  return next->ok() ? TupleOf((*next)->replicas, (*next)->warnings) : RaiseStatus(next->status());
}

PyObject* FinishStream(PyObject* self, PyObject* arguments) {
  int wants_report = 0;
  if (PyArg_ParseTuple(arguments, "p", &wants_report) == 0) return nullptr;
  const std::shared_ptr<TensorStream> stream = StreamObject::Of(self).Use();
  std::optional<absl::StatusOr<v1::Report>> report;
  if (stream == nullptr || !WaitWithoutGil([&](absl::Duration time) {
        report = stream->Finish(time);
        return report.has_value();
      })) {
    return nullptr;
  }
  return report->ok() ? NotesOf(**report, wants_report != 0) : RaiseStatus(report->status());
}

PyObject* CloseStream(PyObject* self, PyObject* /*arguments*/) {
  StreamObject::Of(self).Close();
  return Py_NewRef(Py_None);
}

}  // namespace

PyObject* StartStream(PyObject* checkpoint, PyObject* arguments) {
  std::shared_ptr<const Checkpoint> source;
  TensorStream::Options options;
  int callers_memory = 0;
  if (CheckpointArgument(checkpoint, &source) == 0 ||
      PyArg_ParseTuple(arguments, "O&O&O&O&|p", TextsArgument, &options.devices,
                       OptionalNumberArgument, &options.staging_bytes, NumberArgument,
                       &options.alignment, NumberArgument, &options.prefetch,
                       &callers_memory) == 0) {
    return nullptr;
  }
  options.callers_memory = callers_memory != 0;
  auto stream = ResultOf(
      [=](const std::stop_token& stop) { return TensorStream::Start(source, options, stop); },
      absl::ZeroDuration());
  if (!stream) return nullptr;
  // The caller frees its memory once the stream is closed.
  return StreamObject::New(
      {*std::move(stream), options.callers_memory ? absl::InfiniteDuration() : kTimeToStop});
}

bool AddStream(PyObject* module) {
  static PyMethodDef methods[] = {
      MethodOf<DueMethod>("due"),     MethodOf<ProvideMethod>("provide"),
      MethodOf<NextTensor>("next"),   MethodOf<FinishStream>("finish"),
      MethodOf<CloseStream>("close"), {}};
  return StreamObject::Define(module, "weightlift._engine.Stream", {{Py_tp_methods, methods}},
                              Closable<TensorStream>::Delete);
}

}  // namespace weightlift
