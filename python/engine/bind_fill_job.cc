// _engine.FillJob.
#include "base/status.h"
#include "python/engine/closable.h"
#include "python/engine/fill_job.h"

namespace weightlift {
namespace {

using JobObject = Boxed<Closable<FillJob>>;

// A job writes to its caller's memory, so it is never left to end by itself.
constexpr absl::Duration kUntilStopped = absl::InfiniteDuration();

PyObject* NewJob(PyObject* arguments) {
  FillJob::Options options;
  std::vector<std::string> devices;
  int tls = 0;
  if (PyArg_ParseTuple(arguments, "IIO&O&pO&", &options.rank, &options.ranks, TextsArgument,
                       &devices, TextArgument, &options.ip, &tls, TextArgument,
                       &options.label) == 0) {
    return nullptr;
  }
  options.tls = tls != 0;
  auto job = ResultOf(
      [=](const std::stop_token&) -> absl::StatusOr<std::unique_ptr<FillJob>> {
        FillJob::Options completed = options;
        WL_ASSIGN_OR_RETURN(completed.devices, FindDevices(devices));
        return FillJob::Open(std::move(completed));
      },
      kTimeToStop);
  return job ? JobObject::New({*std::move(job), kUntilStopped}) : nullptr;
}

PyObject* Introduction(PyObject* self, PyObject* /*arguments*/) {
  const std::shared_ptr<FillJob> job = JobObject::Of(self).Use();
  return job == nullptr ? nullptr : ToPython(job->introduction());
}

PyObject* RunJob(PyObject* self, PyObject* arguments) {
  FillJob::Order order;
  if (PyArg_ParseTuple(arguments, "O&O&O&O&O&", TextArgument, &order.introductions, TextArgument,
                       &order.spec, TextArgument, &order.boxes, NumbersArgument, &order.addresses,
                       OptionalCheckpointArgument, &order.scanned) == 0) {
    return nullptr;
  }
  const std::shared_ptr<FillJob> job = JobObject::Of(self).Use();
  if (job == nullptr) return nullptr;
  const std::optional<std::string> report =
      ResultOf([=](const std::stop_token& stop) { return job->Run(order, stop); }, kUntilStopped);
  return report ? ToPython(*report) : nullptr;
}

PyObject* CloseJob(PyObject* self, PyObject* /*arguments*/) {
  JobObject::Of(self).Close();
  return Py_NewRef(Py_None);
}

}  // namespace

bool AddFillJob(PyObject* module) {
  static PyMethodDef methods[] = {MethodOf<Introduction>("introduction"),
                                  MethodOf<RunJob>("run"),
                                  MethodOf<CloseJob>("close"),
                                  {}};
  return JobObject::Define(module, "weightlift._engine.FillJob",
                           {ConstructorOf<NewJob>(), {Py_tp_methods, methods}},
                           Closable<FillJob>::Delete);
}

}  // namespace weightlift
