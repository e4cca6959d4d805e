// _engine.Publisher, Subscriber, Version and Mirror.
#include "python/engine/closable.h"

#include <array>

#include "base/status.h"
#include "job/update/publisher.h"
#include "job/update/subscriber.h"
#include "loader/request/request.h"
#include "python/engine/checkpoint.h"
#include "python/engine/given_tensors.h"

namespace weightlift {
namespace {

// A version, and the publisher that has it.
struct FoundVersion {
  std::string publisher;
  PublishedVersion version;
};

using PublisherObject = Boxed<Closable<Publisher>>;
using SubscriberObject = Boxed<Closable<Subscriber>>;
using VersionObject = Boxed<FoundVersion>;
using MirrorObject = Boxed<std::shared_ptr<Mirror>>;

// Each of their waits ends when it is told to, and a publisher reads its caller's memory.
constexpr absl::Duration kUntilItStops = absl::InfiniteDuration();

template <typename Object>
PyObject* CloseEnd(PyObject* self, PyObject* /*arguments*/) {
  Object::Of(self).Close();
  return Py_NewRef(Py_None);
}

PyObject* NewPublisher(PyObject* arguments) {
  PyObject* job = nullptr;
  Publisher::Options options;
  int tls = 1;
  if (PyArg_ParseTuple(arguments, "O!O&pI", Boxed<Closable<GroupSession>>::type, &job, TextArgument,
                       &options.ip, &tls, &options.keep) == 0)
    return nullptr;
  options.tls = tls != 0;
  const std::shared_ptr<GroupSession> session = Boxed<Closable<GroupSession>>::Of(job).Use();
  if (session == nullptr) return nullptr;
  auto publisher =
      ResultOf([=](const std::stop_token& stop) { return Publisher::Open(session, options, stop); },
               kUntilItStops);
  return publisher ? PublisherObject::New({*std::move(publisher), kUntilItStops}) : nullptr;
}

PyObject* AddressOfPublisher(PyObject* self, PyObject* /*arguments*/) {
  const std::shared_ptr<Publisher> publisher = PublisherObject::Of(self).Use();
  return publisher == nullptr ? nullptr : ToPython(publisher->address());
}

PyObject* PublishTensors(PyObject* self, PyObject* arguments) {
  PyObject* list = nullptr;
  std::string config;
  std::string error;
  if (PyArg_ParseTuple(arguments, "O!O&O&", &PyList_Type, &list, TextArgument, &config,
                       TextArgument, &error) == 0)
    return nullptr;
  std::optional<GivenTensors> given = TensorsOf(list);
  const std::shared_ptr<Publisher> publisher = given ? PublisherObject::Of(self).Use() : nullptr;
  if (publisher == nullptr) return nullptr;
  const auto publish =
      [=, shared = std::make_shared<GivenTensors>(*std::move(given))](const std::stop_token& stop) {
        const absl::StatusOr<Devices> gpus =
            error.empty() ? OpenGpusOf(*shared) : absl::InvalidArgumentError(error);
        if (!gpus.ok()) return publisher->Publish(gpus.status(), config, stop);
        return publisher->Publish(std::span<const LiveTensor>(shared->tensors), config, stop);
      };
  const std::optional<uint64_t> version = ResultOf(publish, kUntilItStops);
  return version ? TupleOf(*version, PublishedPath(publisher->address(), *version)) : nullptr;
}

PyObject* NewSubscriber(PyObject* arguments) {
  std::string publisher;
  std::string ip;
  uint32_t rank = 0;
  if (PyArg_ParseTuple(arguments, "O&O&|I", TextArgument, &publisher, TextArgument, &ip, &rank) ==
      0)
    return nullptr;
  auto subscriber = ResultOf(
      [=](const std::stop_token&) { return Subscriber::Open(publisher, ip, rank); }, kUntilItStops);
  return subscriber ? SubscriberObject::New({*std::move(subscriber), kUntilItStops}) : nullptr;
}

PyObject* AwaitVersion(PyObject* self, PyObject* arguments) {
  uint64_t number = 0;
  int exactly = 0;
  double seconds = 0;
  PyObject* last = nullptr;
  if (PyArg_ParseTuple(arguments, "O&pdO", NumberArgument, &number, &exactly, &seconds, &last) == 0)
    return nullptr;
  const std::shared_ptr<Subscriber> subscriber = SubscriberObject::Of(self).Use();
  if (subscriber == nullptr) return nullptr;
  const auto known =
      Py_TYPE(last) == VersionObject::type ? VersionObject::Of(last).version.layout : nullptr;
  const auto await = [=, publisher = subscriber->publisher()](const std::stop_token& stop) {
    return PublishedVersion::Await(publisher, number, exactly != 0, absl::Seconds(seconds), known,
                                   stop);
  };
  std::optional<PublishedVersion> found = ResultOf(await, kUntilItStops);
  if (!found) return nullptr;
  return TupleOf(VersionObject::New({subscriber->publisher(), *found}), found->number,
                 found->layout->id);
}

PyObject* FetchVersion(PyObject* self, PyObject* arguments) {
  PyObject* mirror = nullptr;
  uint64_t version = 0;
  if (PyArg_ParseTuple(arguments, "O!O&", MirrorObject::type, &mirror, NumberArgument, &version) ==
      0)
    return nullptr;
  const std::shared_ptr<Subscriber> subscriber = SubscriberObject::Of(self).Use();
  if (subscriber == nullptr) return nullptr;
  const auto fetch = [=, own = MirrorObject::Of(mirror)](
                         const std::stop_token& stop) -> absl::StatusOr<std::string> {
    WL_ASSIGN_OR_RETURN(const internal::UpdateReport report, subscriber->Fetch(own, version, stop));
    return ToJson(report);
  };
  const std::optional<std::string> report = ResultOf(fetch, kUntilItStops);
  return report ? ToPython(*report) : nullptr;
}

PyObject* CheckpointOfVersion(PyObject* self, PyObject* arguments) {
  int allow_overflow = 0;
  if (PyArg_ParseTuple(arguments, "p", &allow_overflow) == 0) return nullptr;
  const auto& [publisher, version] = VersionObject::Of(self);
  Source source = PublishedSource(publisher, version);
  absl::StatusOr<Scan> scan =
      source.scan(source.own_path = PublishedPath(publisher, version.number));
  if (!scan.ok()) return RaiseStatus(scan.status());
  return ToPython(
      Checkpoint::Of(std::move(source), std::move(scan->manifest), allow_overflow != 0));
}

PyObject* NewMirror(PyObject* arguments) {
  PyObject* version = nullptr;
  PyObject* list = nullptr;
  int allow_overflow = 0;
  if (PyArg_ParseTuple(arguments, "O!O!p", VersionObject::type, &version, &PyList_Type, &list,
                       &allow_overflow) == 0)
    return nullptr;
  std::vector<Slice> slices(PyList_Size(list));
  for (Py_ssize_t i = 0; Slice& slice : slices) {
    std::array<std::vector<uint64_t>, 2> dims;
    std::string dtype;
    if (PyArg_Parse(PyList_GetItem(list, i++), "(IO&O&O&)", &slice.tensor, NumbersArgument,
                    dims.data(), NumbersArgument, &dims[1], TextArgument, &dtype) == 0)
      return nullptr;
    slice.origin.assign(dims[0].begin(), dims[0].end());
    slice.shape.assign(dims[1].begin(), dims[1].end());
    slice.dtype = ParseDType(dtype).value_or(DType::kU8);
  }
  const auto create = [=,
                       layout = VersionObject::Of(version).version.layout](const std::stop_token&) {
    return Mirror::Create(layout, slices, allow_overflow != 0);
  };
  auto mirror = ResultOf(create, kUntilItStops);
  return mirror ? MirrorObject::New(*std::move(mirror)) : nullptr;
}

PyObject* CheckpointOfMirror(PyObject* self, PyObject* /*arguments*/) {
  const std::shared_ptr<Mirror>& mirror = MirrorObject::Of(self);
  const std::shared_ptr<LiveStorage> storage(new LiveStorage(0),
                                             [mirror](const LiveStorage* own) { delete own; });
  storage->Add({.address = reinterpret_cast<Address>(mirror->bytes().data()),
                .shape = {mirror->bytes().size()},
                .strides = {1}});
  absl::StatusOr<Manifest> manifest =
      Manifest::Create({LiveFileOf(0, storage->bytes())}, mirror->plan().tensors);
  if (!manifest.ok()) return RaiseStatus(manifest.status());
  return ToPython(Checkpoint::Of({.storage = storage, .own_path = std::string(kLivePath)},
                                 *std::move(manifest), mirror->allow_overflow()));
}

}  // namespace

bool AddUpdate(PyObject* module) {
  static PyMethodDef of_publisher[] = {MethodOf<AddressOfPublisher>("address"),
                                       MethodOf<PublishTensors>("publish"),
                                       MethodOf<CloseEnd<PublisherObject>>("close"),
                                       {}};
  static PyMethodDef of_subscriber[] = {MethodOf<AwaitVersion>("wait"),
                                        MethodOf<FetchVersion>("fetch"),
                                        MethodOf<CloseEnd<SubscriberObject>>("close"),
                                        {}};
  static PyMethodDef of_version[] = {MethodOf<CheckpointOfVersion>("checkpoint"), {}};
  static PyMethodDef of_mirror[] = {MethodOf<CheckpointOfMirror>("checkpoint"), {}};
  return PublisherObject::Define(module, "weightlift._engine.Publisher",
                                 {ConstructorOf<NewPublisher>(), {Py_tp_methods, of_publisher}},
                                 Closable<Publisher>::Delete) &&
         SubscriberObject::Define(module, "weightlift._engine.Subscriber",
                                  {ConstructorOf<NewSubscriber>(), {Py_tp_methods, of_subscriber}},
                                  Closable<Subscriber>::Delete) &&
         VersionObject::Define(module, "weightlift._engine.Version",
                               {{Py_tp_methods, of_version}}) &&
         MirrorObject::Define(module, "weightlift._engine.Mirror",
                              {ConstructorOf<NewMirror>(), {Py_tp_methods, of_mirror}});
}

}  // namespace weightlift
