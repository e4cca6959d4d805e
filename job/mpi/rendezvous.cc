#include "job/mpi/rendezvous.h"

#include <xxhash.h>

#include <optional>
#include <utility>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "base/machine.h"
#include "base/status.h"
#include "base/text.h"
#include "loader/plan/spec.h"
#include "transport/mpi/launcher.h"
#include "weightlift/internal/group.pb.h"

namespace weightlift {
namespace {

// A mesh axis that the layout divides tensors over. Empty if every device gets them all.
std::string ShardedAxis(const v1::LoadSpec& spec) {
  for (const v1::Rule& rule : spec.rules().rules()) {
    if (!rule.split().empty()) return rule.split(0).axes(0);
    if (!rule.place().empty()) return rule.place(0).axis();
  }
  return spec.preset() == "replicate" ? "" : spec.preset();
}

// Tasks that have not found each other would all be host 0 of 1, and take the same shards.
absl::Status CheckLoneLoad(const Group& group, const Assignment& own) {
  const std::string axis = ShardedAxis(own.request.spec());
  if (group.size() > 1 || axis.empty() || !own.request.spec().mesh().empty())
    return absl::OkStatus();
  const std::optional<LaunchedTask> task = FindUnjoinedTask(group.library() != nullptr);
  if (!task.has_value()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "this is ", task->ToString(),
      ", but it has joined no other task, and would take the shards of host 0 of 1. Form a job: "
      "give each task --coordinator HOST:PORT --hosts ",
      task->tasks.has_value() ? absl::StrCat(*task->tasks) : "N", " --host-index $",
      task->rank_variable,
      ", or start them with Open MPI's mpirun or srun --mpi=pmix. If each task is to shard the "
      "whole model over its own devices, say so with --mesh, such as --mesh ",
      Printable(axis), "=", own.devices.size()));
}

// Fills in the spec, and all the devices that this rank could use.
absl::Status Introduce(const absl::StatusOr<Proposal>& proposal, Assignment& own,
                       internal::Hello& hello) {
  WL_RETURN_IF_ERROR(proposal.status());
  const DeviceSpec& spec = proposal->devices;
  *own.request.mutable_spec() = proposal->spec;
  WL_ASSIGN_OR_RETURN(own.devices, ListDevices(spec));

  // Each rank may reach the checkpoint by a path of its own, and name its own devices. But a rank
  // that finds no GPU must not quietly take host memory while the others take GPUs.
  v1::LoadSpec shared = proposal->spec;
  shared.set_checkpoint(proposal->devices_are_default ? DeviceKindName(spec.kind) : "");
  const std::string options =
      shared.SerializeAsString() + (proposal->name_is_default ? "" : proposal->name);
  hello.set_options_hash(XXH3_64bits(options.data(), options.size()));
  hello.set_name(proposal->name);
  hello.set_device_count(spec.count);
  for (const DeviceInfo& info : own.devices) {
    internal::Hello::Device& device = *hello.add_devices();
    device.set_cuda(info.kind == DeviceKind::kCuda);
    device.set_name(info.name);
    device.set_uuid(info.uuid);
  }
  return absl::OkStatus();
}

DeviceOffer OfferOf(const internal::Hello& hello) {
  DeviceOffer offer{.count = static_cast<int>(hello.device_count())};
  for (const internal::Hello::Device& device : hello.devices()) {
    offer.devices.push_back({.kind = device.cuda() ? DeviceKind::kCuda : DeviceKind::kCpu,
                             .name = device.name(),
                             .uuid = device.uuid()});
  }
  return offer;
}

}  // namespace

absl::StatusOr<Assignment> Rendezvous(Group& group, const absl::StatusOr<Proposal>& proposal) {
  Assignment own;
  if (group.size() > 1)
    own.label = absl::StrCat("rank ", group.rank(), " on ", Printable(HostName()));
  internal::Hello hello;
  hello.set_label(own.label);
  *hello.mutable_error() = ToError(Introduce(proposal, own, hello));

  std::vector<DeviceOffer> offers;
  internal::Hello first;
  for (const std::string& bytes : group.AllGather(hello.SerializeAsString())) {
    CHECK(hello.ParseFromString(bytes));
    WL_RETURN_IF_ERROR(Annotate(FromError(hello.error()), hello.label()));
    if (offers.empty()) first = hello;
    if (hello.options_hash() != first.options_hash()) {
      return absl::InvalidArgumentError(absl::StrCat(
          hello.label(), ": its options, layout file or default devices differ from those of ",
          first.label(), "; only the checkpoint's path and --devices may differ between ranks"));
    }
    offers.push_back(OfferOf(hello));
  }

  WL_ASSIGN_OR_RETURN(const std::vector<std::vector<int>> shares, DivideDevices(offers));
  own.devices = Pick(own.devices, shares[group.rank()]);
  own.request.set_name(first.name());
  for (int rank = 0; rank < group.size(); ++rank) own.request.add_workers(absl::StrCat(rank));
  WL_RETURN_IF_ERROR(CheckLoneLoad(group, own));
  return own;
}

absl::Status Agree(Group& group, const absl::Status& own) {
  v1::Error error = ToError(own);
  for (const std::string& bytes : group.AllGather(error.SerializeAsString())) {
    CHECK(error.ParseFromString(bytes));
    WL_RETURN_IF_ERROR(FromError(error));
  }
  return absl::OkStatus();
}

}  // namespace weightlift
