// _engine.Save, which is a SaveJob.
#include "python/engine/closable.h"

#include <algorithm>
#include <array>

#include "base/status.h"
#include "job/save/save_job.h"
#include "loader/request/request.h"
#include "python/engine/given_tensors.h"

namespace weightlift {
namespace {

using SaveObject = Boxed<Closable<SaveJob>>;

// A save reads its caller's memory, so it is never left to end by itself.
constexpr absl::Duration kUntilItEnds = absl::InfiniteDuration();

PyObject* NewSave(PyObject* arguments) {
  PyObject* job = nullptr;
  SaveOptions options;
  std::vector<std::string> names;
  std::vector<std::string> contents;
  PyObject* list = nullptr;
  std::array<int, 3> flags{};
  if (PyArg_ParseTuple(arguments, "O!O&O&O&O&ppO&O&O&O!p", Boxed<Closable<GroupSession>>::type,
                       &job, PathArgument, &options.path, NumberArgument, &options.max_file_bytes,
                       NumberArgument, &options.staging_bytes, TextArgument, &options.dtype,
                       flags.data(), &flags[1], TextArgument, &options.format, TextsArgument,
                       &names, TextsArgument, &contents, &PyList_Type, &list, &flags[2]) == 0) {
    return nullptr;
  }
  options.allow_overflow = flags[0] != 0;
  options.overwrite = flags[1] != 0;
  for (size_t i = 0; i < std::min(names.size(), contents.size()); ++i)
    options.companions[names[i]] = contents[i];
  std::optional<GivenTensors> given = TensorsOf(list);
  const std::shared_ptr<GroupSession> session =
      given ? Boxed<Closable<GroupSession>>::Of(job).Use() : nullptr;
  if (session == nullptr) return nullptr;
  const auto begin = [=, shared = std::make_shared<GivenTensors>(*std::move(given))](
                         const std::stop_token& stop) -> absl::StatusOr<std::shared_ptr<SaveJob>> {
    WL_ASSIGN_OR_RETURN(const Devices host, OpenNamedDevices(std::vector<std::string>{"cpu:0"}));
    WL_ASSIGN_OR_RETURN(Devices gpus, OpenGpusOf(*shared));
    auto save = std::make_shared<SaveJob>(session, options, host.front(), std::move(gpus));
    WL_RETURN_IF_ERROR(save->Begin(shared->tensors, /*snapshot=*/flags[2] != 0, stop));
    return save;
  };
  auto save = ResultOf(begin, kUntilItEnds);
  return save ? SaveObject::New({*std::move(save), kUntilItEnds}) : nullptr;
}

PyObject* FinishSave(PyObject* self, PyObject* /*arguments*/) {
  std::shared_ptr<SaveJob> save = SaveObject::Of(self).Use();
  if (save == nullptr) return nullptr;
  SaveObject::Of(self).Close();
  const auto finish =
      [save = std::move(save)](const std::stop_token& stop) -> absl::StatusOr<std::string> {
    WL_ASSIGN_OR_RETURN(const internal::SaveReport report, save->Finish(stop));
    return ToJson(report);
  };
  const std::optional<std::string> report = ResultOf(finish, kUntilItEnds);
  return report ? ToPython(*report) : nullptr;
}

}  // namespace

bool AddSave(PyObject* module) {
  static PyMethodDef methods[] = {MethodOf<FinishSave>("finish"), {}};
  return SaveObject::Define(module, "weightlift._engine.Save",
                            {ConstructorOf<NewSave>(), {Py_tp_methods, methods}},
                            Closable<SaveJob>::Delete);
}

}  // namespace weightlift
