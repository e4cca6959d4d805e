// _engine.Save, which is a SaveJob.
#include "python/engine/closable.h"

#include <algorithm>
#include <array>

#include "base/status.h"
#include "job/save/save_job.h"
#include "loader/request/request.h"

namespace weightlift {
namespace {

using SaveObject = Boxed<Closable<SaveJob>>;

// A save reads its caller's memory, so it is never left to end by itself.
constexpr absl::Duration kUntilItEnds = absl::InfiniteDuration();

// A rank's tensors, with the name of the GPU that each box is on, or "".
struct GivenTensors {
  std::vector<LiveTensor> tensors;
  std::vector<std::string> devices;
};

bool AddBoxes(PyObject* boxes, LiveTensor& tensor, std::vector<std::string>& devices) {
  const uint64_t element_bytes = (DTypeBits(ParseDType(tensor.dtype).value_or(DType::kU8)) + 7) / 8;
  for (Py_ssize_t i = 0; i < PyList_Size(boxes); ++i) {
    std::array<std::vector<uint64_t>, 3> dims;
    LiveTensor::Box& box = tensor.boxes.emplace_back();
    if (PyArg_Parse(PyList_GetItem(boxes, i), "(O&O&O&O&O&O&)", NumbersArgument, dims.data(),
                    NumbersArgument, &dims[1], NumbersArgument, &dims[2], NumberArgument,
                    &box.view.address, TextArgument, &devices.emplace_back(), NumberArgument,
                    &box.mesh) == 0) {
      return false;
    }
    if (std::ranges::any_of(dims,
                            [&](const auto& one) { return one.size() != tensor.shape.size(); })) {
      RaiseStatus(absl::InvalidArgumentError("a box has other dimensions than its tensor"));
      return false;
    }
    box.origin.assign(dims[0].begin(), dims[0].end());
    box.view.shape.assign(dims[1].begin(), dims[1].end());
    box.view.strides.assign(dims[2].begin(), dims[2].end());
    box.view.element_bytes = element_bytes;
  }
  return true;
}

// `list` is as in _engine.pyi. Nothing, with an exception set, if it is malformed.
std::optional<GivenTensors> TensorsOf(PyObject* list) {
  GivenTensors given;
  for (Py_ssize_t i = 0; i < PyList_Size(list); ++i) {
    LiveTensor& tensor = given.tensors.emplace_back();
    std::vector<uint64_t> shape;
    int keeps_dtype = 0;
    PyObject* boxes = nullptr;
    if (PyArg_Parse(PyList_GetItem(list, i), "(O&O&O&O!p)", TextArgument, &tensor.name,
                    TextArgument, &tensor.dtype, NumbersArgument, &shape, &PyList_Type, &boxes,
                    &keeps_dtype) == 0) {
      return std::nullopt;
    }
    tensor.shape.assign(shape.begin(), shape.end());
    tensor.keeps_dtype = keeps_dtype != 0;
    if (!AddBoxes(boxes, tensor, given.devices)) return std::nullopt;
  }
  return given;
}

// Opens the GPUs, and has the views name them.
absl::StatusOr<Devices> OpenGpusOf(GivenTensors& given) {
  std::vector<std::string> names;
  for (const std::string& name : given.devices) {
    if (!name.empty() && std::ranges::count(names, name) == 0) names.push_back(name);
  }
  if (names.empty()) return Devices();
  WL_ASSIGN_OR_RETURN(Devices gpus, OpenNamedDevices(names));
  auto name = given.devices.begin();
  for (LiveTensor& tensor : given.tensors) {
    for (LiveTensor::Box& box : tensor.boxes) {
      const auto found = std::ranges::find(names, *name++);
      if (found != names.end()) box.view.device = gpus[found - names.begin()].get();
    }
  }
  return gpus;
}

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
