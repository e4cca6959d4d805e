#include "worker/client/attach.h"

#include <sys/socket.h>

#include <filesystem>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/machine.h"
#include "base/status.h"
#include "base/text.h"
#include "base/unix_socket.h"
#include "loader/device/device_spec.h"
#include "weightlift/v1/attach.pb.h"
#include "worker/client/device_choice.h"
#include "worker/client/shard_table.h"

namespace weightlift {
namespace {

// Room for ten million shards.
constexpr size_t kMaxResponseBytes = kGiB;

absl::Status BadResponse(std::string_view why) {
  return absl::InternalError(absl::StrCat("the worker's response is wrong: ", why));
}

absl::Status ErrorOf(const v1::AttachResponse& response) {
  if (!response.has_error()) return absl::OkStatus();
  const auto code = static_cast<absl::StatusCode>(response.error().code());
  return {code == absl::StatusCode::kOk ? absl::StatusCode::kUnknown : code,
          Printable(response.error().message())};
}

absl::StatusOr<std::string> Setting(const std::string& given, const char* variable,
                                    std::string_view what) {
  std::string value = given.empty() ? EnvironmentVariable(variable) : given;
  if (!value.empty()) return value;
  return absl::InvalidArgumentError(
      absl::StrCat("cannot attach: no ", what, " is given, and ", variable, " is not set"));
}

// Whether WEIGHTLIFT_VERSION applies to these options. Another service or job numbers its versions
// by itself.
bool IsEnvironmentsModel(const AttachOptions& options) {
  if (!options.name.empty() && options.name != EnvironmentVariable("WEIGHTLIFT_NAME")) return false;
  const std::string socket = EnvironmentVariable("WEIGHTLIFT_SOCKET");
  std::error_code missing;
  return options.socket.empty() || socket.empty() || options.socket == socket ||
         std::filesystem::equivalent(options.socket, socket, missing);
}

}  // namespace

// A series of requests to one worker, each on a new connection, under one deadline.
class WorkerDialogue {  // NOLINT(misc-use-internal-linkage): Attachment::State has one.
 public:
  WorkerDialogue(std::string socket, const AttachOptions& options)
      : socket_(std::move(socket)), deadline_(SteadyNow() + options.timeout), stop_(options.stop) {}

  // A refusal by the worker is OK here, and is in `response`.
  absl::Status Ask(const v1::AttachRequest& request, v1::AttachResponse& response) {
    WL_ASSIGN_OR_RETURN(connection_, ConnectSocket(socket_, deadline_ - SteadyNow()));
    const absl::StatusOr<std::string> bytes = RoundTrip(request);
    // Cancelled even with a response, since the connection that would be the lease may have been
    // shut.
    if (stop_.stop_requested()) return absl::CancelledError("the wait was called off");
    WL_RETURN_IF_ERROR(bytes.status());
    return response.ParseFromString(*bytes) ? absl::OkStatus() : BadResponse("it does not parse");
  }

  absl::StatusOr<Descriptor> NextBuffer() {
    WL_RETURN_IF_ERROR(LimitWait());
    absl::StatusOr<Descriptor> buffer = ReceiveDescriptor(connection_.get());
    if (absl::IsInvalidArgument(buffer.status())) return BadResponse(buffer.status().message());
    return buffer;
  }

 private:
  absl::StatusOr<std::string> RoundTrip(const v1::AttachRequest& request) {
    const std::stop_callback hang_up(stop_, [&] { shutdown(connection_.get(), SHUT_RDWR); });
    WL_RETURN_IF_ERROR(LimitWait());
    const absl::Status sent = SendMessage(connection_.get(), request.SerializeAsString());
    // A worker that hangs up early may have said why.
    if (!absl::IsUnavailable(sent)) WL_RETURN_IF_ERROR(sent);
    WL_RETURN_IF_ERROR(LimitWait());
    absl::StatusOr<std::string> bytes = ReceiveMessage(connection_.get(), kMaxResponseBytes);
    if (absl::IsInvalidArgument(bytes.status())) return BadResponse(bytes.status().message());
    WL_RETURN_IF_ERROR(Annotate(bytes.status(), "no response from " + Printable(socket_)));
    return bytes;
  }

  absl::Status LimitWait() { return SetSocketTimeout(connection_.get(), deadline_ - SteadyNow()); }

  std::string socket_;
  absl::Time deadline_;
  std::stop_token stop_;
  Descriptor connection_;
};

// An attachment's connection, the worker's response, and the mapped memory.
struct Attachment::State {
  State(std::string socket, const AttachOptions& options) : lease(std::move(socket), options) {}

  // Leaves `device` open, and the worker's consent for it in `response`. All that can be known to
  // be wrong is found before the real request, since being granted ownership costs a reload.
  absl::Status Negotiate(const DeviceChoice& choice) {
    // The first request finds out what the worker has. A worker with host memory grants one that
    // names no device, and no worker grants one for a GPU that cannot exist.
    const bool first_will_do = choice.kind != DeviceKind::kCuda && choice.number.value_or(0) == 0;
    if (!first_will_do) request.set_uuid("none");
    WL_RETURN_IF_ERROR(lease.Ask(request, response));
    absl::Status refusal = ErrorOf(response);
    const std::vector<std::string> uuids(response.worker_uuids().begin(),
                                         response.worker_uuids().end());
    if (refusal.ok() && (!first_will_do || !uuids.empty())) {
      return BadResponse("it grants a device that was not asked for");
    }

    if (!uuids.empty()) {
      if (choice.kind == DeviceKind::kCpu) {
        return absl::NotFoundError("the worker has GPUs, not host memory");
      }
      WL_ASSIGN_OR_RETURN(const DeviceInfo gpu, ChooseGpu(choice, uuids));
      WL_ASSIGN_OR_RETURN(device, OpenDevice(gpu));
      request.set_uuid(gpu.uuid);
    } else {
      const uint32_t number = choice.number.value_or(0);
      WL_ASSIGN_OR_RETURN(device, OpenDevice({.name = absl::StrCat("cpu:", number)}));
      if (first_will_do || !(absl::IsNotFound(refusal) || absl::IsInvalidArgument(refusal))) {
        return refusal;
      }
      if (choice.kind == DeviceKind::kCuda) {
        return absl::NotFoundError("the worker has host memory, not GPUs");
      }
      request.set_local_device(number);
    }
    WL_RETURN_IF_ERROR(lease.Ask(request, response));
    return ErrorOf(response);
  }

  absl::Status CheckGrant() const {
    if (response.version() == 0 ||
        (request.version() != 0 && response.version() != request.version())) {
      return BadResponse(absl::StrCat("it grants version ", response.version()));
    }
    const int granted = static_cast<int>(response.local_device());
    const auto& uuids = response.worker_uuids();
    const bool as_asked =
        request.has_uuid()
            ? granted >= 0 && granted < uuids.size() && uuids[granted] == request.uuid()
            : uuids.empty() && response.local_device() == request.local_device();
    return as_asked ? absl::OkStatus() : BadResponse("it grants a device that was not asked for");
  }

  absl::Status Take(const DeviceChoice& choice) {
    WL_RETURN_IF_ERROR(Negotiate(choice));
    WL_RETURN_IF_ERROR(CheckGrant());
    absl::StatusOr<ShardTable> read = ShardTable::Read(response, device->info().kind);
    if (!read.ok()) return BadResponse(read.status().message());
    table = *std::move(read);
    if (response.buffers().empty()) return absl::OkStatus();

    const std::vector<uint64_t> sizes(response.buffers().begin(), response.buffers().end());
    const Access access = request.mode() == v1::AttachRequest::OWN ? Access::kWrite : Access::kRead;
    WL_ASSIGN_OR_RETURN(region, device->Import(sizes, access, [&] { return lease.NextBuffer(); }));
    table.Locate(region->address());
    return absl::OkStatus();
  }

  // First, so that it ends last: the worker counts the memory as free from then on.
  WorkerDialogue lease;
  v1::AttachRequest request;
  google::protobuf::Arena arena;
  v1::AttachResponse& response = *google::protobuf::Arena::Create<v1::AttachResponse>(&arena);
  ShardTable table;
  std::unique_ptr<Device> device;
  std::unique_ptr<Region> region;
};

Attachment::Attachment(std::unique_ptr<State> state) : state_(std::move(state)) {}
Attachment::Attachment(Attachment&& other) noexcept = default;
Attachment& Attachment::operator=(Attachment&& other) noexcept = default;
Attachment::~Attachment() = default;

std::span<const AttachedShard> Attachment::shards() const { return state_->table.shards(); }
const AttachedShard* Attachment::Find(std::string_view name) const {
  return state_->table.Find(name);
}
std::string_view Attachment::name() const { return state_->request.name(); }
uint64_t Attachment::version() const { return state_->response.version(); }
uint64_t Attachment::weights_id() const { return state_->response.weights_id(); }
std::string_view Attachment::device() const { return state_->device->info().name; }
std::string_view Attachment::uuid() const { return state_->device->info().uuid; }
uint32_t Attachment::global_device() const { return state_->response.global_device(); }
std::string_view Attachment::mesh() const { return state_->response.mesh(); }

absl::StatusOr<std::optional<uint64_t>> PinnedVersion(const AttachOptions& options) {
  if (options.after.has_value()) {
    if (!options.version.has_value()) return 0;
    return absl::InvalidArgumentError("cannot attach: give a version or `after`, not both");
  }
  const std::string text = EnvironmentVariable("WEIGHTLIFT_VERSION");
  if (options.version || text.empty() || !IsEnvironmentsModel(options)) return options.version;
  uint64_t version = 0;
  if (absl::SimpleAtoi(text, &version)) return version;
  return absl::InvalidArgumentError(
      absl::StrCat("cannot attach: WEIGHTLIFT_VERSION is ", Quote(text), ", which is no version"));
}

absl::StatusOr<Attachment> Attach(const AttachOptions& options) {
  WL_ASSIGN_OR_RETURN(std::string socket, Setting(options.socket, "WEIGHTLIFT_SOCKET", "socket"));
  WL_ASSIGN_OR_RETURN(const std::string name, Setting(options.name, "WEIGHTLIFT_NAME", "name"));
  WL_ASSIGN_OR_RETURN(const std::optional<uint64_t> version, PinnedVersion(options));
  WL_ASSIGN_OR_RETURN(const DeviceChoice choice, ParseDeviceChoice(options.device));
  if (options.timeout <= absl::ZeroDuration()) {
    return absl::InvalidArgumentError("cannot attach: the time limit must be positive");
  }

  auto state = std::make_unique<Attachment::State>(std::move(socket), options);
  state->request.set_name(Printable(name));
  state->request.set_version(version.value_or(0));
  state->request.set_unpinned(!version.has_value());
  if (options.after.has_value()) state->request.set_after(*options.after);
  state->request.set_mode(options.mode == AttachMode::kOwn ? v1::AttachRequest::OWN
                                                           : v1::AttachRequest::READ);
  WL_RETURN_IF_ERROR(Annotate(state->Take(choice), "cannot attach to " + Quote(name)));
  return Attachment(std::move(state));
}

}  // namespace weightlift
