#include "python/engine/given_tensors.h"

#include <algorithm>
#include <array>

#include "base/status.h"
#include "loader/request/request.h"

namespace weightlift {
namespace {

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

}  // namespace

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

}  // namespace weightlift
