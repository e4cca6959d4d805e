// What _engine offers for dry runs, and for calls to a coordinator.
#include "python/engine/glue.h"

#include <mutex>

#include "base/encoding.h"
#include "base/status.h"
#include "base/text.h"
#include "coordinator/load/requests.h"
#include "loader/checkpoint/config.h"
#include "loader/layout/rules.h"
#include "loader/plan/spec.h"
#include "loader/request/inspect.h"
#include "loader/request/request.h"
#include "loader/storage/address.h"
#include "loader/storage/registry.h"
#include "transport/grpc/client.h"

namespace weightlift {
namespace {

template <typename Message>
absl::StatusOr<std::string> AsJson(const absl::StatusOr<Message>& message) {
  WL_RETURN_IF_ERROR(message.status());
  return ToJson(*message);
}

// For work that takes no memory, and so can be left behind at once.
PyObject* TextOf(std::function<absl::StatusOr<std::string>()> work) {
  const std::optional<std::string> text = ResultOf(
      [work = std::move(work)](const std::stop_token&) { return work(); }, absl::ZeroDuration());
  return text ? ToPython(*text) : nullptr;
}

PyObject* ParseBytesFunction(PyObject* /*module*/, PyObject* arguments) {
  std::string text;
  if (PyArg_ParseTuple(arguments, "O&", TextArgument, &text) == 0) return nullptr;
  const absl::StatusOr<uint64_t> bytes = ParseBytes(text);
  return bytes.ok() ? ToPython(*bytes) : RaiseStatus(bytes.status());
}

PyObject* DefaultNameFunction(PyObject* /*module*/, PyObject* arguments) {
  std::string path;
  if (PyArg_ParseTuple(arguments, "O&", PathArgument, &path) == 0) return nullptr;
  return ToPython(DefaultName(WithoutSecrets(path)));
}

PyObject* WithoutSecretsFunction(PyObject* /*module*/, PyObject* arguments) {
  std::string path;
  if (PyArg_ParseTuple(arguments, "O&", PathArgument, &path) == 0) return nullptr;
  return ToPython(Printable(WithoutSecrets(path)));
}

PyObject* CheckSpecFunction(PyObject* /*module*/, PyObject* arguments) {
  std::string json;
  if (PyArg_ParseTuple(arguments, "O&", TextArgument, &json) == 0) return nullptr;
  const absl::StatusOr<v1::LoadSpec> spec = FromJson<v1::LoadSpec>(json);
  const absl::Status checked = spec.ok() ? CheckSpec(*spec) : spec.status();
  return checked.ok() ? Py_NewRef(Py_None) : RaiseStatus(checked);
}

PyObject* LayoutFunction(PyObject* /*module*/, PyObject* arguments) {
  std::string text;
  int is_json = 0;
  if (PyArg_ParseTuple(arguments, "O&p", PathArgument, &text, &is_json) == 0) return nullptr;
  return TextOf([=]() -> absl::StatusOr<std::string> {
    v1::LoadSpec spec;
    if (is_json != 0) {
      WL_ASSIGN_OR_RETURN(*spec.mutable_rules(), ParseLayout(text));
    } else {
      WL_RETURN_IF_ERROR(SetLayout(text, spec));
    }
    return ToJson(spec);
  });
}

absl::StatusOr<HostShape> HostShapeOf(const std::string& devices) {
  WL_ASSIGN_OR_RETURN(const DeviceSpec spec,
                      devices.empty() ? DefaultDeviceSpec() : ParseDeviceSpec(devices));
  const absl::StatusOr<HostShape> shape = ImagineHost(spec);
  // NOT_FOUND would pass for a missing file.
  if (!shape.ok()) return absl::FailedPreconditionError(shape.status().message());
  return *shape;
}

PyObject* HostShapeFunction(PyObject* /*module*/, PyObject* arguments) {
  std::string devices;
  if (PyArg_ParseTuple(arguments, "O&", TextArgument, &devices) == 0) return nullptr;
  const std::optional<HostShape> shape =
      ResultOf([=](const std::stop_token&) { return HostShapeOf(devices); }, absl::ZeroDuration());
  return shape ? TupleOf(DeviceKindName(shape->kind), shape->devices) : nullptr;
}

PyObject* PlanFunction(PyObject* /*module*/, PyObject* arguments) {
  std::string path;
  std::string json;
  uint64_t hosts = 0;
  std::string devices;
  if (PyArg_ParseTuple(arguments, "O&O&O&O&", PathArgument, &path, TextArgument, &json,
                       NumberArgument, &hosts, TextArgument, &devices) == 0) {
    return nullptr;
  }
  return TextOf([=]() -> absl::StatusOr<std::string> {
    WL_ASSIGN_OR_RETURN(auto spec, FromJson<v1::LoadSpec>(json));
    const std::string checkpoint = WithoutSecrets(path);
    spec.set_checkpoint(Printable(checkpoint));
    WL_ASSIGN_OR_RETURN(const HostShape shape, HostShapeOf(devices));
    return AsJson(DryRun(*NewAnyStorage(path), checkpoint, spec,
                         std::min<uint64_t>(hosts, UINT32_MAX), shape));
  });
}

PyObject* InspectFunction(PyObject* /*module*/, PyObject* arguments) {
  std::string path;
  std::string json;
  if (PyArg_ParseTuple(arguments, "O&O&", PathArgument, &path, TextArgument, &json) == 0)
    return nullptr;
  return TextOf([=]() -> absl::StatusOr<std::string> {
    if (path.empty()) return absl::InvalidArgumentError("no checkpoint is named");
    WL_ASSIGN_OR_RETURN(const auto spec, FromJson<v1::LoadSpec>(json));
    return AsJson(Inspect(*NewAnyStorage(path), WithoutSecrets(path), spec));
  });
}

PyObject* ReadConfigFunction(PyObject* /*module*/, PyObject* arguments) {
  std::string path;
  std::string name;
  if (PyArg_ParseTuple(arguments, "O&O&", PathArgument, &path, TextArgument, &name) == 0) {
    return nullptr;
  }
  return TextOf([=]() -> absl::StatusOr<std::string> {
    const std::unique_ptr<Storage> storage = NewAnyStorage(path);
    WL_ASSIGN_OR_RETURN(const std::string version, storage->ResolveVersion(WithoutSecrets(path)));
    WL_ASSIGN_OR_RETURN(ConfigFile file, ReadConfigFile(*storage, version, name));
    if (!file.bytes.has_value()) return absl::NotFoundError(Printable(file.path) + " is missing");
    absl::StatusOr<std::string> text = DecodeText(*std::move(file.bytes));
    return text.ok() ? text : Annotate(text.status(), Printable(file.path));
  });
}

// Into an Endpoint. The files are read for each call, so that credentials can be renewed.
int EndpointArgument(PyObject* object, void* endpoint) {
  std::string address;
  SecurityFlags flags;
  int tls = 0;
  int insecure = 0;
  if (PyArg_ParseTuple(object, "O&O&O&O&O&pp", TextArgument, &address, PathArgument,
                       &flags.tls_cert, PathArgument, &flags.tls_key, PathArgument, &flags.tls_ca,
                       PathArgument, &flags.token_file, &tls, &insecure) == 0) {
    return 0;
  }
  flags.tls = tls != 0;
  flags.insecure = insecure != 0;
  absl::StatusOr<Endpoint> checked = DialingEndpoint(address, flags);
  if (!checked.ok()) {
    RaiseStatus(checked.status());
    return 0;
  }
  *static_cast<Endpoint*>(endpoint) = *std::move(checked);
  return 1;
}

PyObject* CallFunction(PyObject* /*module*/, PyObject* arguments) {
  Endpoint endpoint;
  std::string method;
  std::string json;
  if (PyArg_ParseTuple(arguments, "O&O&O&", EndpointArgument, &endpoint, TextArgument, &method,
                       TextArgument, &json) == 0) {
    return nullptr;
  }
  return TextOf([=]() -> absl::StatusOr<std::string> {
    const CoordinatorClient client(endpoint);
    if (method == "List") return AsJson(client.List());
    if (method == "Plan") {
      WL_ASSIGN_OR_RETURN(const auto request, FromJson<v1::PlanRequest>(json));
      return AsJson(client.Plan(request));
    }
    WL_ASSIGN_OR_RETURN(const auto request, FromJson<v1::NameRequest>(json));
    if (method == "Cancel") return AsJson(client.Cancel(request.name()));
    if (method == "Unload") return AsJson(client.Unload(request.name()));
    return absl::InvalidArgumentError("there is no method " + Quote(method));
  });
}

// Events on their way to the thread that has the GIL.
class EventMailbox {
 public:
  void Post(std::string event) {
    const std::scoped_lock lock(mutex_);
    events_.push_back(std::move(event));
  }

  // False if `callback` raises.
  bool DeliverTo(PyObject* callback) {
    return std::ranges::all_of(TakeAll(), [&](const std::string& event) {
      PyObject* result = PyObject_CallFunction(callback, "s#", event.data(), std::ssize(event));
      Py_XDECREF(result);
      return result != nullptr;
    });
  }

 private:
  std::vector<std::string> TakeAll() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(events_, {});
  }

  std::mutex mutex_;
  std::vector<std::string> events_;
};

PyObject* AwaitVersionFunction(PyObject* /*module*/, PyObject* arguments) {
  Endpoint endpoint;
  v1::ModelRequest request;
  uint64_t after = 0;
  double seconds = 0;
  if (PyArg_ParseTuple(arguments, "O&O&O&d", EndpointArgument, &endpoint, TextArgument,
                       request.mutable_name(), NumberArgument, &after, &seconds) == 0) {
    return nullptr;
  }
  request.set_version(after);
  const std::optional<std::string> model = ResultOf(
      [=](const std::stop_token& stop) {
        return AsJson(CoordinatorClient(endpoint).Await(request, absl::Seconds(seconds), stop));
      },
      kTimeToStop);
  return model ? ToPython(*model) : nullptr;
}

PyObject* WatchLoadFunction(PyObject* /*module*/, PyObject* arguments) {
  Endpoint endpoint;
  std::string json;
  PyObject* on_event = nullptr;
  if (PyArg_ParseTuple(arguments, "O&O&O", EndpointArgument, &endpoint, TextArgument, &json,
                       &on_event) == 0) {
    return nullptr;
  }
  const auto mailbox = std::make_shared<EventMailbox>();
  const auto watch = [=](const std::stop_token& stop) -> absl::StatusOr<bool> {
    WL_ASSIGN_OR_RETURN(const auto request, FromJson<v1::LoadRequest>(json));
    WL_RETURN_IF_ERROR(CoordinatorClient(endpoint).Load(
        request,
        {.on_event = [&](const v1::LoadEvent& event) { mailbox->Post(ToJson(event)); },
         .on_lost = [&] { mailbox->Post(""); }},
        stop));
    return true;
  };
  if (!ResultOf(watch, kTimeToStop, [&] { return mailbox->DeliverTo(on_event); })) return nullptr;
  return Py_NewRef(Py_None);
}

}  // namespace

bool AddRequests(PyObject* module) {
  static PyMethodDef functions[] = {MethodOf<ParseBytesFunction>("parse_bytes"),
                                    MethodOf<DefaultNameFunction>("default_name"),
                                    MethodOf<WithoutSecretsFunction>("shown"),
                                    MethodOf<CheckSpecFunction>("check_spec"),
                                    MethodOf<LayoutFunction>("layout"),
                                    MethodOf<HostShapeFunction>("host_shape"),
                                    MethodOf<PlanFunction>("plan"),
                                    MethodOf<InspectFunction>("inspect"),
                                    MethodOf<ReadConfigFunction>("read_config"),
                                    MethodOf<CallFunction>("call"),
                                    MethodOf<AwaitVersionFunction>("await_version"),
                                    MethodOf<WatchLoadFunction>("watch_load"),
                                    {}};
  return PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace weightlift
