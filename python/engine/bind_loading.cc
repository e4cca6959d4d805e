// _engine.Checkpoint, its loads within this process, and the engine's own memory.
#include "python/engine/glue.h"

#include <atomic>
#include <ranges>

#include "base/status.h"
#include "job/local_job.h"
#include "python/engine/checkpoint.h"

namespace weightlift {
namespace {

using CheckpointObject = Boxed<std::shared_ptr<const Checkpoint>>;

// The destination of weightlift.load: the planned buffers of one device, which the tensors then
// own.
class OwnedBuffers final : public Destination {
 public:
  explicit OwnedBuffers(std::shared_ptr<Device> device) : device_(std::move(device)) {}

  absl::StatusOr<Weights> Open(const Request& request) override {
    WL_ASSIGN_OR_RETURN(Weights weights, Destination::Open(request));
    whole_ = HoldRegion(device_, weights.TakeRegion(0), request.plan.devices().front().bytes);
    for (uint32_t i = 0; i < request.plan.plan().sharding().targets.size(); ++i) {
      tensors_.push_back(
          PartOf(whole_, weights.placement().Offset(i, 0), request.plan.ShardBytes(i, 0)));
    }
    return weights;
  }

  std::vector<HeldBytes> TakeTensors() { return std::move(tensors_); }

 private:
  const std::shared_ptr<Device> device_;
  HeldBytes whole_;
  std::vector<HeldBytes> tensors_;
};

// The arguments that Checkpoint.load and Checkpoint.fill share.
struct LoadArguments {
  std::string device;
  std::optional<uint64_t> staging_bytes;
  uint64_t alignment = 1;
  PyObject* progress = Py_None;
  int wants_report = 0;
};

PyObject* NewCheckpointObject(absl::StatusOr<Checkpoint> checkpoint) {
  if (!checkpoint.ok()) return RaiseStatus(checkpoint.status());
  return CheckpointObject::New(std::make_shared<const Checkpoint>(*std::move(checkpoint)));
}

// The options come one by one, since a process's first use of Protobuf's JSON takes a millisecond.
PyObject* NewCheckpoint(PyObject* arguments) {
  std::string path;
  v1::LoadSpec spec;
  int allow_trailing_bytes = 0;
  int allow_unversioned = 0;
  int allow_overflow = 0;
  std::optional<uint64_t> files;
  int accept_doubt = 0;
  const char* shared = nullptr;
  Py_ssize_t shared_bytes = 0;
  int verify = 1;
  int cache = 0;
  if (PyArg_ParseTuple(arguments, "O&O&pO&|ppO&py#pp", PathArgument, &path, TextArgument,
                       spec.mutable_variant(), &allow_trailing_bytes, TextArgument,
                       spec.mutable_dtype(), &allow_unversioned, &allow_overflow,
                       OptionalNumberArgument, &files, &accept_doubt, &shared, &shared_bytes,
                       &verify, &cache) == 0) {
    return nullptr;
  }
  spec.set_allow_trailing_bytes(allow_trailing_bytes != 0);
  spec.set_allow_unversioned(allow_unversioned != 0);
  spec.set_allow_overflow(allow_overflow != 0);
  spec.set_no_verify(verify == 0);
  spec.set_cache(cache != 0);
  if (files.has_value()) spec.set_files(std::min<uint64_t>(*files, UINT32_MAX));
  if (shared_bytes > 0) {
    return NewCheckpointObject(Checkpoint::Receive(path, spec, std::string(shared, shared_bytes)));
  }
  std::optional<Checkpoint> checkpoint = ResultOf(
      [=](const std::stop_token&) { return Checkpoint::Read(path, spec, accept_doubt != 0); },
      absl::ZeroDuration());
  return checkpoint ? NewCheckpointObject(*std::move(checkpoint)) : nullptr;
}

PyObject* Contents(PyObject* self, PyObject* /*arguments*/) {
  const Checkpoint& checkpoint = *CheckpointObject::Of(self);
  PyObject* tensors = ListOf(
      std::views::iota(uint32_t{0}, static_cast<uint32_t>(checkpoint.size())), [&](uint32_t i) {
        const StoredTensor& tensor = checkpoint.Stored(i);
        return TupleOf(tensor.name, DTypeName(checkpoint.TypeOf(i)),
                       std::span<const uint64_t>(tensor.shape));
      });
  if (tensors == nullptr) return nullptr;
  return TupleOf(tensors, std::vector(checkpoint.warnings().begin(), checkpoint.warnings().end()));
}

PyObject* DoubtMethod(PyObject* self, PyObject* /*arguments*/) {
  return ToPython(CheckpointObject::Of(self)->doubt());
}

PyObject* ShareMethod(PyObject* self, PyObject* /*arguments*/) {
  const std::string shared = CheckpointObject::Of(self)->Share();
  return PyBytes_FromStringAndSize(shared.data(), std::ssize(shared));
}

PyObject* SelectMethod(PyObject* self, PyObject* arguments) {
  std::vector<uint64_t> tensors;
  if (PyArg_ParseTuple(arguments, "O&", NumbersArgument, &tensors) == 0) return nullptr;
  return NewCheckpointObject(CheckpointObject::Of(self)->Select({tensors.begin(), tensors.end()}));
}

// Into `views` or, if that is null, into buffers of the engine's.
PyObject* LoadWhole(PyObject* self, const LoadArguments& given,
                    const std::shared_ptr<CallerViews>& views) {
  const std::shared_ptr<const Checkpoint> checkpoint = CheckpointObject::Of(self);
  const auto share_done = std::make_shared<std::atomic<double>>(0);
  using Loaded = std::pair<std::vector<HeldBytes>, v1::Report>;
  const auto load = [=](const std::stop_token& stop) -> absl::StatusOr<Loaded> {
    WL_ASSIGN_OR_RETURN(const Devices devices, OpenNamedDevices({&given.device, 1}));
    const auto buffers = std::make_shared<OwnedBuffers>(devices.front());
    Job job = checkpoint->NewJob(
        views == nullptr ? internal::LoadRecord::BUFFERS : internal::LoadRecord::CALLERS,
        given.staging_bytes);
    job.record.mutable_request()->mutable_spec()->set_alignment(given.alignment);
    job.io.destination = views == nullptr ? std::shared_ptr<Destination>(buffers) : views;
    job.timeouts.stall =
        absl::InfiniteDuration();  // There is no other host to hold up, and Ctrl-C works.
    job.on_progress = [&](const v1::Model& model, const v1::Report& /*report*/) {
      *share_done =
          static_cast<double>(model.done_bytes()) / static_cast<double>(model.total_bytes() + 1);
    };
    JobResult result = RunLocalJob(std::move(job), devices, stop);
    WL_RETURN_IF_ERROR(result.status);
    return Loaded(buffers->TakeTensors(), std::move(result.report));
  };
  const auto tell = [&] {
    if (given.progress == Py_None) return true;
    PyObject* result = PyObject_CallFunction(given.progress, "d", share_done->load());
    Py_XDECREF(result);
    return result != nullptr;
  };
  // The caller frees its memory once this returns, so such a load is never left to end by itself.
  const std::optional<Loaded> loaded =
      ResultOf(load, views == nullptr ? kTimeToStop : absl::InfiniteDuration(), tell);
  if (!loaded) return nullptr;
  const auto& warnings = loaded->second.warnings();  // Those of the scan come first.
  return TupleOf(loaded->first,
                 std::vector(warnings.begin() + checkpoint->warnings().size(), warnings.end()),
                 NotesOf(loaded->second, given.wants_report != 0));
}

PyObject* LoadMethod(PyObject* self, PyObject* arguments) {
  LoadArguments given;
  if (PyArg_ParseTuple(arguments, "O&O&O&|Op", TextArgument, &given.device, OptionalNumberArgument,
                       &given.staging_bytes, NumberArgument, &given.alignment, &given.progress,
                       &given.wants_report) == 0) {
    return nullptr;
  }
  return LoadWhole(self, given, nullptr);
}

PyObject* FillMethod(PyObject* self, PyObject* arguments) {
  LoadArguments given;
  std::vector<Address> addresses;
  if (PyArg_ParseTuple(arguments, "O&O&O&|Op", TextArgument, &given.device, OptionalNumberArgument,
                       &given.staging_bytes, NumbersArgument, &addresses, &given.progress,
                       &given.wants_report) == 0) {
    return nullptr;
  }
  const Checkpoint& checkpoint = *CheckpointObject::Of(self);
  if (addresses.size() != checkpoint.size()) {
    return RaiseStatus(absl::InvalidArgumentError("there must be one address for each tensor"));
  }
  const auto views = std::make_shared<CallerViews>();
  for (size_t i = 0; i < addresses.size(); ++i) views->Add(checkpoint.IndexOf(i), 0, addresses[i]);
  return LoadWhole(self, given, views);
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
  const absl::StatusOr<Devices> host = OpenNamedDevices(std::vector<std::string>{"cpu:0"});
  const absl::Status room = host.ok() ? CheckRoom(*host, bytes) : host.status();
  return room.ok() ? Py_NewRef(Py_None) : RaiseStatus(room);
}

PyObject* FreeBytesFunction(PyObject* /*module*/, PyObject* arguments) {
  std::string device;
  if (PyArg_ParseTuple(arguments, "O&", TextArgument, &device) == 0) return nullptr;
  const auto measure = [=](const std::stop_token&) -> absl::StatusOr<uint64_t> {
    WL_ASSIGN_OR_RETURN(const Devices found, OpenNamedDevices({&device, 1}));
    return FreeBytesOn(*found.front());
  };
  const std::optional<uint64_t> bytes = ResultOf(measure, kTimeToStop);
  return bytes ? ToPython(*bytes) : nullptr;
}

}  // namespace

PyObject* NotesOf(const v1::Report& report, bool wants_json) {
  const auto& fallbacks = report.hosts(0).fallbacks();
  return TupleOf(std::vector(fallbacks.begin(), fallbacks.end()),
                 wants_json ? ReportJson(report) : "");
}

PyObject* ToPython(Checkpoint checkpoint) { return NewCheckpointObject(std::move(checkpoint)); }

int CheckpointArgument(PyObject* object, void* shared_checkpoint) {
  if (Py_TYPE(object) != CheckpointObject::type) {
    PyErr_SetString(PyExc_TypeError, "expected a Checkpoint");
    return 0;
  }
  *static_cast<std::shared_ptr<const Checkpoint>*>(shared_checkpoint) =
      CheckpointObject::Of(object);
  return 1;
}

bool AddLoading(PyObject* module) {
  static PyMethodDef functions[] = {MethodOf<CheckHostRoomFunction>("check_host_room"),
                                    MethodOf<FreeBytesFunction>("free_bytes"),
                                    MethodOf<AllocateFunction>("allocate"),
                                    {}};
  static PyMethodDef methods[] = {MethodOf<Contents>("contents"),  MethodOf<DoubtMethod>("doubt"),
                                  MethodOf<ShareMethod>("share"),  MethodOf<SelectMethod>("select"),
                                  MethodOf<LoadMethod>("load"),    MethodOf<FillMethod>("fill"),
                                  MethodOf<StartStream>("stream"), {}};
  return PyModule_AddFunctions(module, functions) == 0 &&
         CheckpointObject::Define(module, "weightlift._engine.Checkpoint",
                                  {ConstructorOf<NewCheckpoint>(), {Py_tp_methods, methods}});
}

}  // namespace weightlift
