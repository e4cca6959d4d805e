// _engine.attach.
#include <dlfcn.h>
#include "python/engine/glue.h"

#include <bit>

#include "worker/client/attach.h"

namespace weightlift {
namespace {

// The calling thread's CUDA context, which decides the default device, for use on another thread.
// It neither loads nor starts a driver, since a process that has done so cannot fork.
class CallersContext {
 public:
  CallersContext() {
    void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (driver == nullptr) return;
    const auto get = reinterpret_cast<Get>(dlsym(driver, "cuCtxGetCurrent"));
    push_ = reinterpret_cast<Push>(dlsym(driver, "cuCtxPushCurrent_v2"));
    pop_ = reinterpret_cast<Get>(dlsym(driver, "cuCtxPopCurrent_v2"));
    if (get == nullptr || push_ == nullptr || pop_ == nullptr || get(&context_) != 0) {
      context_ = nullptr;
    }
    dlclose(driver);
  }

  absl::StatusOr<Attachment> AttachWithin(AttachOptions options, std::stop_token stop) const {
    options.stop = std::move(stop);
    const bool pushed = context_ != nullptr && push_(context_) == 0;
    absl::StatusOr<Attachment> attachment = Attach(options);
    void* popped = nullptr;
    if (pushed) pop_(&popped);
    return attachment;
  }

 private:
  using Get = int (*)(void**);
  using Push = int (*)(void*);

  void* context_ = nullptr;
  Push push_ = nullptr;
  Get pop_ = nullptr;
};

PyObject* ShardToPython(const AttachedShard& shard, HeldBytes bytes) {
  bytes.address = std::bit_cast<Address>(shard.data);
  bytes.size = shard.bytes;
  PyObject* boxes = ListOf(shard.boxes, [](const AttachedBox& box) {
    return TupleOf(box.global_offsets, box.local_offsets, box.shape);
  });
  if (boxes == nullptr) return nullptr;
  return TupleOf(shard.name, shard.dtype, shard.shape, shard.global_shape, shard.global_offsets,
                 boxes, bytes);
}

PyObject* AttachFunction(PyObject* /*module*/, PyObject* arguments) {
  AttachOptions options;
  int own = 0;
  double seconds = 0;
  if (PyArg_ParseTuple(arguments, "O&O&O&pO&d|O&", PathArgument, &options.socket, TextArgument,
                       &options.name, OptionalNumberArgument, &options.version, &own, TextArgument,
                       &options.device, &seconds, OptionalNumberArgument, &options.after) == 0) {
    return nullptr;
  }
  options.mode = own != 0 ? AttachMode::kOwn : AttachMode::kRead;
  options.timeout = absl::Seconds(seconds);
  std::optional<Attachment> attached =
      ResultOf([options, context = CallersContext()](
                   const std::stop_token& stop) { return context.AttachWithin(options, stop); },
               absl::ZeroDuration());
  if (!attached) return nullptr;

  const auto lease = std::make_shared<const Attachment>(*std::move(attached));
  const DeviceName device = DeviceName::Parse(lease->device()).value();
  const HeldBytes held{.owner = device.kind == DeviceKind::kCuda ? KeptFromChildren(lease) : lease,
                       .device = device,
                       .read_only = own == 0};
  PyObject* shards = ListOf(lease->shards(),
                            [&](const AttachedShard& shard) { return ShardToPython(shard, held); });
  if (shards == nullptr) return nullptr;
  return TupleOf(lease->name(), lease->version(), lease->weights_id(), lease->device(),
                 lease->global_device(), lease->mesh(), shards);
}

PyObject* PinnedVersionFunction(PyObject* /*module*/, PyObject* arguments) {
  AttachOptions options;
  if (PyArg_ParseTuple(arguments, "O&O&O&|O&", PathArgument, &options.socket, TextArgument,
                       &options.name, OptionalNumberArgument, &options.version,
                       OptionalNumberArgument, &options.after) == 0) {
    return nullptr;
  }
  const absl::StatusOr<std::optional<uint64_t>> version = PinnedVersion(options);
  return version.ok() ? ToPython(version->value_or(0)) : RaiseStatus(version.status());
}

}  // namespace

bool AddAttach(PyObject* module) {
  static PyMethodDef functions[] = {
      MethodOf<AttachFunction>("attach"), MethodOf<PinnedVersionFunction>("pinned_version"), {}};
  return PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace weightlift
