// From what a person gives to what the engine takes, and back. The command and the Python package
// both come through here.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "base/status.h"
#include "loader/checkpoint/scan.h"
#include "loader/device/device_spec.h"
#include "loader/plan/plan.h"
#include "loader/storage/storage.h"
#include "weightlift/v1/load.pb.h"

namespace weightlift {

// `layout` is a preset's name, or the path of a rule file, which is read.
absl::Status SetLayout(const std::string& layout, v1::LoadSpec& spec);

ScanOptions ScanOptionsOf(const v1::LoadSpec& spec);

// The host that a dry run assumes. Looks at this machine's GPUs only where `devices` leaves their
// number open.
absl::StatusOr<HostShape> ImagineHost(const DeviceSpec& devices);

// The rules that the layout "tp" stands for, if `spec` names it. They settle Scan::doubt, together
// with the plan, which holds each split tensor to the config's size.
absl::StatusOr<v1::Layout> FamilyRulesFor(Storage& storage, const Scan& scan,
                                          const v1::LoadSpec& spec);

// The spec's layout for this checkpoint, as a rule file. Here and below, `checkpoint` is the
// spec's, but need not be UTF-8.
absl::StatusOr<std::string> EmitLayout(Storage& storage, const std::string& checkpoint,
                                       const v1::LoadSpec& spec);

// The report for `hosts` separate machines that see the files as this one does.
absl::StatusOr<v1::Report> DryRun(Storage& storage, const std::string& checkpoint,
                                  const v1::LoadSpec& spec, uint32_t hosts, HostShape shape);

// A proto's strings are UTF-8. This is `name` itself if it is, and else Printable.
std::string ForProto(std::string_view name);

// With the proto's field names, and fields at their defaults too.
std::string ToJson(const google::protobuf::Message& message);

absl::Status ReadJson(std::string_view json, google::protobuf::Message& into);

template <typename Message>
absl::StatusOr<Message> FromJson(std::string_view json) {
  Message message;
  WL_RETURN_IF_ERROR(ReadJson(json, message));
  return message;
}

}  // namespace weightlift
