#include "loader/request/inspect.h"

#include <utility>

#include "base/status.h"
#include "base/text.h"
#include "loader/checkpoint/scan.h"
#include "loader/request/request.h"

namespace weightlift {

absl::StatusOr<v1::Inspection> Inspect(Storage& storage, const std::string& checkpoint,
                                       const v1::LoadSpec& spec) {
  ScanOptions options = ScanOptionsOf(spec);
  options.accept_doubt = false;  // No layout is applied here that could prove the checkpoint whole.
  options.keep_metadata = true;
  WL_ASSIGN_OR_RETURN(Scan scan, ScanCheckpoint(storage, checkpoint, options));
  v1::Inspection inspection;
  inspection.set_checkpoint_bytes(scan.manifest.bytes());
  for (const std::string& warning : scan.warnings) inspection.add_warnings(Printable(warning));
  for (size_t i = 0; i < scan.manifest.files().size(); ++i) {
    v1::Inspection::File& file = *inspection.add_files();
    file.set_name(ForProto(scan.manifest.files()[i].name));
    file.set_bytes(scan.manifest.files()[i].size);
    for (auto& [key, value] : scan.metadata[i]) (*file.mutable_metadata())[key] = std::move(value);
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

}  // namespace weightlift
