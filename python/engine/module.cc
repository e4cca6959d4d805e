// The extension module. python/weightlift/_engine.pyi describes it.
#include "absl/log/globals.h"
#include "base/machine.h"
#include "python/engine/glue.h"
#include "re2/re2.h"

// NOLINTNEXTLINE(readability-identifier-naming): Python looks for this name.
PyMODINIT_FUNC PyInit__engine() {
  // gRPC would write to the program's stderr about failures that it also reports to us.
  if (weightlift::EnvironmentVariable("GRPC_VERBOSITY").empty()) {
    absl::SetMinLogLevel(absl::LogSeverityAtLeast::kFatal);
  }
  // The first pattern makes a singleton of RE2's, which a fork must not find half made.
  const RE2 first("");
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "weightlift._engine",
                                   "The C++ engine under the weightlift package.", -1};
  PyObject* module = PyModule_Create(&definition);
  for (const auto add : {weightlift::AddBuffer, weightlift::AddLoading, weightlift::AddStream,
                         weightlift::AddFillJob, weightlift::AddSave, weightlift::AddUpdate,
                         weightlift::AddAttach, weightlift::AddRequests}) {
    if (module != nullptr && !add(module)) Py_CLEAR(module);
  }
  return module;
}
