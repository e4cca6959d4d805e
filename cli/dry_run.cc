#include "cli/dry_run.h"

#include <algorithm>
#include <map>
#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "cli/console.h"
#include "cli/report_output.h"
#include "cli/request.h"
#include "cli/table.h"
#include "loader/checkpoint/scan.h"
#include "loader/request/inspect.h"
#include "loader/request/request.h"
#include "loader/storage/registry.h"

namespace weightlift {
namespace {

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
  WL_ASSIGN_OR_RETURN(const v1::LoadSpec spec, SpecFrom(flags));
  const std::unique_ptr<Storage> storage = NewAnyStorage(flags.given_checkpoint);
  if (flags.json) {
    WL_ASSIGN_OR_RETURN(const v1::Inspection inspection, Inspect(*storage, flags.checkpoint, spec));
    for (const std::string& warning : inspection.warnings()) Warn(warning);
    PrintJson(inspection);
  } else {
    // The table has no use for the metadata, which can be large.
    WL_ASSIGN_OR_RETURN(const Scan scan,
                        ScanCheckpoint(*storage, flags.checkpoint, ScanOptionsOf(spec)));
    for (const std::string& warning : scan.warnings) Warn(warning);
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
