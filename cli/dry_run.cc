#include "cli/dry_run.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "cli/console.h"
#include "cli/report_output.h"
#include "cli/request.h"
#include "cli/table.h"
#include "loader/checkpoint/scan.h"
#include "loader/request/request.h"
#include "loader/storage/registry.h"

namespace weightlift {
namespace {

absl::StatusOr<Scan> ScanHeaders(const Flags& flags) {
  return ScanCheckpoint(*NewAnyStorage(flags.given_checkpoint), flags.checkpoint,
                        {.variant = flags.variant,
                         .allow_trailing_bytes = flags.allow_trailing_bytes,
                         .allow_unversioned = flags.allow_unversioned,
                         .files = flags.files});
}

v1::Inspection Describe(const Scan& scan) {
  v1::Inspection inspection;
  inspection.set_checkpoint_bytes(scan.manifest.bytes());
  for (const std::string& warning : scan.warnings) inspection.add_warnings(Printable(warning));
  for (const StoredFile& stored : scan.manifest.files()) {
    v1::Inspection::File& file = *inspection.add_files();
    file.set_name(ForProto(stored.name));
    file.set_bytes(stored.size);
  }
  for (const StoredTensor& stored : scan.manifest.tensors()) {
    v1::Inspection::Tensor& tensor = *inspection.add_tensors();
    tensor.set_name(stored.name);
    tensor.set_dtype(DTypeName(stored.dtype));
    tensor.mutable_shape()->Assign(stored.shape.begin(), stored.shape.end());
    tensor.set_bytes(stored.bytes());
    for (const Piece& piece : stored.pieces) {
      tensor.add_files(inspection.files(static_cast<int>(piece.file)).name());
    }
  }
  return inspection;
}

void PrintTensors(const Manifest& manifest) {
  std::vector<Row> rows = {{"TENSOR", "DTYPE", "SHAPE", "SIZE", "FILE"}};
  std::map<std::string_view, uint64_t> bytes_by_dtype;
  for (const StoredTensor& tensor : manifest.tensors()) {
    rows.push_back({tensor.name, std::string(DTypeName(tensor.dtype)), FormatDims(tensor.shape),
                    FormatBytes(tensor.bytes()),
                    tensor.pieces.size() == 1 ? manifest.files()[tensor.pieces[0].file].name
                                              : Count(tensor.pieces.size(), "piece")});
    bytes_by_dtype[DTypeName(tensor.dtype)] += tensor.bytes();
  }
  PrintTable(rows, "lllrl");
  std::vector<std::string> shares;
  shares.reserve(bytes_by_dtype.size());
  for (const auto& [dtype, bytes] : bytes_by_dtype) {
    shares.push_back(absl::StrCat(dtype, " ", FormatBytes(bytes)));
  }
  Print(absl::StrCat("\n", Count(manifest.tensors().size(), "tensor"), " in ",
                     Count(manifest.files().size(), "file"), ": ", FormatBytes(manifest.bytes()),
                     shares.empty() ? "" : absl::StrCat(" (", ListSome(shares), ")"), ".\n"));
}

}  // namespace

absl::Status RunInspect(const Flags& flags) {
  WL_ASSIGN_OR_RETURN(const Scan scan, ScanHeaders(flags));
  for (const std::string& warning : scan.warnings) Warn(warning);
  if (flags.json) {
    PrintJson(Describe(scan));
  } else {
    PrintTensors(scan.manifest);
  }
  return absl::OkStatus();
}

absl::Status RunPlan(const Flags& flags) {
  WL_ASSIGN_OR_RETURN(const v1::LoadSpec spec, SpecFrom(flags));
  if (flags.emit_layout) {
    WL_ASSIGN_OR_RETURN(const std::string rules,
                        EmitLayout(*NewAnyStorage(flags.given_checkpoint), flags.checkpoint, spec));
    Print(rules);
    return absl::OkStatus();
  }
  WL_ASSIGN_OR_RETURN(const DeviceSpec devices, DevicesFrom(flags, /*aloud=*/true));
  WL_ASSIGN_OR_RETURN(const HostShape shape, ImagineHost(devices));
  WL_ASSIGN_OR_RETURN(const v1::Report report,
                      DryRun(*NewAnyStorage(flags.given_checkpoint), flags.checkpoint, spec,
                             std::max(flags.hosts, 1U), shape));
  PrintPlan(report, flags.json);
  return absl::OkStatus();
}

}  // namespace weightlift
