// _engine.FillJob, which is a GroupSession.
#include "python/engine/closable.h"

#include <array>
#include <map>

#include "base/status.h"
#include "job/grpc/group_session.h"
#include "python/engine/checkpoint.h"

namespace weightlift {
namespace {

using JobObject = Boxed<Closable<GroupSession>>;

// A job writes to its caller's memory, so it is never left to end by itself.
constexpr absl::Duration kUntilStopped = absl::InfiniteDuration();

// What one rank wants of a job, and where that goes.
struct Wanted {
  internal::Boxes boxes;
  std::shared_ptr<CallerViews> views = std::make_shared<CallerViews>();
};

// `shards` is as in _engine.pyi. Nothing, with an exception set, if it is malformed.
std::optional<Wanted> WantedOf(PyObject* shards, uint32_t devices) {
  Wanted wanted;
  std::map<uint32_t, internal::Boxes::Kind> by_tensor;
  for (Py_ssize_t i = 0; i < PyList_Size(shards); ++i) {
    uint32_t tensor = 0;
    uint32_t device = 0;
    std::array<std::vector<uint64_t>, 3> dims;
    std::string dtype;
    Address address = 0;
    if (PyArg_Parse(PyList_GetItem(shards, i), "(IIO&O&O&O&O&)", &tensor, &device, NumbersArgument,
                    dims.data(), NumbersArgument, &dims[1], NumbersArgument, &dims[2], TextArgument,
                    &dtype, NumberArgument, &address) == 0) {
      return std::nullopt;
    }
    if (device >= devices) {
      RaiseStatus(absl::InvalidArgumentError("a shard is for a device that is not listed"));
      return std::nullopt;
    }
    internal::Boxes::Kind& kind = by_tensor[tensor];
    while (std::cmp_less(kind.shards_size(), devices)) kind.add_shards();
    internal::Boxes::Box& box = *kind.mutable_shards(static_cast<int>(device))->add_boxes();
    box.mutable_offsets()->Assign(dims[0].begin(), dims[0].end());
    box.mutable_shape()->Assign(dims[1].begin(), dims[1].end());
    box.mutable_strides()->Assign(dims[2].begin(), dims[2].end());
    box.set_dtype(dtype);
    wanted.views->Add(tensor, device, address);
  }
  // A model has many tensors, but few kinds of them.
  wanted.boxes.set_devices(devices);
  std::map<std::string, internal::Boxes::Kind*> kinds;
  for (const auto& [tensor, own] : by_tensor) {
    internal::Boxes::Kind*& kind = kinds[own.SerializeAsString()];
    if (kind == nullptr) *(kind = wanted.boxes.add_kinds()) = own;
    kind->add_tensors(tensor);
  }
  return wanted;
}

PyObject* NewFillJob(PyObject* arguments) {
  GroupSession::Options options;
  int tls = 0;
  if (PyArg_ParseTuple(arguments, "IIO&pO&", &options.rank, &options.ranks, TextArgument,
                       &options.ip, &tls, TextArgument, &options.label) == 0) {
    return nullptr;
  }
  options.tls = tls != 0;
  auto session =
      ResultOf([=](const std::stop_token&) { return GroupSession::Open(options); }, kTimeToStop);
  return session ? JobObject::New({*std::move(session), kUntilStopped}) : nullptr;
}

PyObject* Introduction(PyObject* self, PyObject* /*arguments*/) {
  const std::shared_ptr<GroupSession> session = JobObject::Of(self).Use();
  return session == nullptr ? nullptr : ToPython(session->introduction());
}

PyObject* ConnectJob(PyObject* self, PyObject* arguments) {
  std::string introductions;
  if (PyArg_ParseTuple(arguments, "O&", TextArgument, &introductions) == 0) return nullptr;
  const std::shared_ptr<GroupSession> session = JobObject::Of(self).Use();
  const auto connect = [=](const std::stop_token& stop) -> absl::StatusOr<bool> {
    WL_RETURN_IF_ERROR(session->Connect(introductions, stop));
    return true;
  };
  return session != nullptr && ResultOf(connect, kUntilStopped) ? Py_NewRef(Py_None) : nullptr;
}

PyObject* RunFillJob(PyObject* self, PyObject* arguments) {
  std::shared_ptr<const Checkpoint> checkpoint;
  uint32_t scanner = 0;
  std::string strategy;
  std::optional<uint64_t> staging_bytes;
  std::vector<std::string> devices;
  PyObject* shards = nullptr;
  if (PyArg_ParseTuple(arguments, "O&IO&O&O&O!", CheckpointArgument, &checkpoint, &scanner,
                       TextArgument, &strategy, OptionalNumberArgument, &staging_bytes,
                       TextsArgument, &devices, &PyList_Type, &shards) == 0) {
    return nullptr;
  }
  const std::optional<Wanted> wanted = WantedOf(shards, devices.size());
  const std::shared_ptr<GroupSession> session = wanted ? JobObject::Of(self).Use() : nullptr;
  if (session == nullptr) return nullptr;
  Job job = checkpoint->NewJob(internal::LoadRecord::CALLERS, staging_bytes);
  job.record.mutable_request()->mutable_spec()->set_strategy(strategy);
  job.scanner = scanner;
  job.io.destination = wanted->views;
  const auto run =
      [=, boxes = wanted->boxes](const std::stop_token& stop) -> absl::StatusOr<std::string> {
    WL_ASSIGN_OR_RETURN(Devices opened, OpenNamedDevices(devices));
    JobResult result = session->Run(job, boxes, std::move(opened), stop);
    if (result.status.ok()) return ReportJson(std::move(result.report));
    return session->failed_elsewhere() ? absl::UnavailableError(result.status.message())
                                       : result.status;
  };
  const std::optional<std::string> report = ResultOf(run, kUntilStopped);
  return report ? ToPython(*report) : nullptr;
}

PyObject* FailedElsewhere(PyObject* self, PyObject* /*arguments*/) {
  const std::shared_ptr<GroupSession> session = JobObject::Of(self).Use();
  return session == nullptr ? nullptr : Py_NewRef(session->failed_elsewhere() ? Py_True : Py_False);
}

PyObject* CloseJob(PyObject* self, PyObject* /*arguments*/) {
  JobObject::Of(self).Close();
  return Py_NewRef(Py_None);
}

}  // namespace

bool AddFillJob(PyObject* module) {
  static PyMethodDef methods[] = {MethodOf<Introduction>("introduction"),
                                  MethodOf<ConnectJob>("connect"),
                                  MethodOf<RunFillJob>("run"),
                                  MethodOf<FailedElsewhere>("failed_elsewhere"),
                                  MethodOf<CloseJob>("close"),
                                  {}};
  return JobObject::Define(module, "weightlift._engine.FillJob",
                           {ConstructorOf<NewFillJob>(), {Py_tp_methods, methods}},
                           Closable<GroupSession>::Delete);
}

}  // namespace weightlift
