#include "worker/load/source.h"

#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "loader/family/precision.h"
#include "loader/request/fetch.h"
#include "loader/request/request.h"

namespace weightlift {

const std::string& Source::PathFor(const internal::LoadRecord& record) const {
  const std::string& named = record.request().spec().checkpoint();
  if (!own_path.empty() && own_path != named) return own_path;
  return record.resolved_checkpoint().empty() ? named : record.resolved_checkpoint();
}

absl::StatusOr<std::shared_ptr<const ScannedCheckpoint>> ScannedCheckpoint::Of(
    Storage& storage, Scan scan, const v1::LoadSpec& spec, const std::string& path) {
  internal::WorkerMessage::Scanned message;
  WL_ASSIGN_OR_RETURN(*message.mutable_family_rules(), FamilyRulesFor(storage, scan, spec));
  WL_ASSIGN_OR_RETURN(const std::vector<std::string> keep_f32,
                      NamesKeptInF32(storage, scan.checkpoint, scan.manifest, spec.dtype()));
  message.mutable_keep_f32()->Assign(keep_f32.begin(), keep_f32.end());
  if (path == spec.checkpoint() && scan.checkpoint != path) {
    message.set_resolved_checkpoint(scan.checkpoint);
  }
  if (const absl::Status kept =
          spec.cache() ? FetchCompanions(storage, path, scan.checkpoint) : absl::OkStatus();
      !kept.ok()) {
    scan.warnings.push_back(
        absl::StrCat("--cache has not kept the files beside the weights: ", kept.message()));
  }
  for (const std::string& warning : scan.warnings) message.add_warnings(Printable(warning));
  message.set_fingerprint(scan.fingerprint);
  message.mutable_view()->set_shared(scan.shared);
  message.mutable_view()->set_cached(scan.cached);
  return std::make_shared<const ScannedCheckpoint>(
      std::make_shared<const Manifest>(std::move(scan.manifest)), std::move(message));
}

}  // namespace weightlift
