#include "python/engine/checkpoint.h"

#include <xxhash.h>

#include <algorithm>
#include <functional>
#include <utility>

#include "base/status.h"
#include "base/text.h"
#include "loader/checkpoint/manifest_wire.h"
#include "loader/plan/spec.h"
#include "loader/request/request.h"
#include "loader/storage/address.h"
#include "loader/storage/registry.h"
#include "weightlift/internal/group.pb.h"

namespace weightlift {
namespace {

uint64_t HashOfPath(const v1::LoadSpec& spec) {
  return XXH3_64bits(spec.checkpoint().data(), spec.checkpoint().size());
}

}  // namespace

Checkpoint::Checkpoint(const std::string& path, v1::LoadSpec spec)
    : source_{.storage = NewAnyStorage(path), .own_path = WithoutSecrets(path)},
      spec_(std::move(spec)) {
  spec_.set_checkpoint(ForProto(source_.own_path));
}

absl::StatusOr<Checkpoint> Checkpoint::Read(const std::string& path, v1::LoadSpec spec,
                                            bool accept_doubt) {
  if (path.empty()) return absl::InvalidArgumentError("no checkpoint is named");
  Checkpoint result(path, std::move(spec));
  Source& source = result.source_;
  ScanOptions options = ScanOptionsOf(result.spec_);
  options.accept_doubt = accept_doubt;
  WL_ASSIGN_OR_RETURN(Scan scan, ScanCheckpoint(*source.storage, source.own_path, options));
  result.doubt_ = Printable(scan.doubt.message());
  const std::string named = std::exchange(source.own_path, scan.checkpoint);
  source.scanned_here = true;
  WL_ASSIGN_OR_RETURN(result.scanned_,
                      ScannedCheckpoint::Of(*source.storage, std::move(scan), result.spec_, named));
  if (result.spec_.dtype().empty()) return result;
  const auto& keep_f32 = result.scanned_->message.keep_f32();
  WL_ASSIGN_OR_RETURN(const Plan plan,
                      MakePlan(result.scanned_->offered.manifest(), result.spec_, {HostShape()},
                               {.keep_f32 = {keep_f32.begin(), keep_f32.end()}}));
  for (uint32_t target = 0; target < plan.sharding().targets.size(); ++target) {
    result.cast_types_.push_back(plan.ShardSpecOf(target).dtype);
  }
  return result;
}

Checkpoint Checkpoint::Of(Source source, Manifest manifest, bool allow_overflow) {
  Checkpoint result;
  result.spec_.set_checkpoint(source.own_path);
  result.spec_.set_allow_overflow(allow_overflow);
  result.source_ = std::move(source);
  result.scanned_ = std::make_shared<const ScannedCheckpoint>(
      std::make_shared<const Manifest>(std::move(manifest)), internal::WorkerMessage::Scanned());
  return result;
}

std::string Checkpoint::Share() const {
  internal::SharedScan shared;
  *shared.mutable_scanned() = scanned_->message;
  shared.mutable_scanned()->set_manifest(CompressManifest(scanned_->message.manifest()));
  shared.set_checkpoint_hash(HashOfPath(spec_));
  shared.set_doubt(doubt_);
  return shared.SerializeAsString();
}

absl::StatusOr<Checkpoint> Checkpoint::Receive(const std::string& path, v1::LoadSpec spec,
                                               const std::string& shared) {
  Checkpoint result(path, std::move(spec));
  internal::SharedScan scan;
  if (!scan.ParseFromString(shared)) return absl::InternalError("another rank's scan is malformed");
  if (scan.checkpoint_hash() != HashOfPath(result.spec_)) {
    scan.mutable_scanned()->clear_resolved_checkpoint();
  }
  WL_ASSIGN_OR_RETURN(auto manifest, SharedManifest(scan.scanned().manifest()));
  result.scanned_ = std::make_shared<const ScannedCheckpoint>(std::move(manifest),
                                                              std::move(*scan.mutable_scanned()));
  result.doubt_ = scan.doubt();
  return result;
}

absl::StatusOr<Checkpoint> Checkpoint::Select(std::vector<uint32_t> tensors) const {
  if (std::ranges::adjacent_find(tensors, std::greater_equal()) != tensors.end() ||
      (!tensors.empty() && tensors.back() >= manifest().tensors().size())) {
    return absl::InvalidArgumentError("those are not tensors of the checkpoint, in file order");
  }
  Checkpoint result = *this;
  result.selection_ = std::move(tensors);
  return result;
}

Job Checkpoint::NewJob(internal::LoadRecord::Memory memory,
                       std::optional<uint64_t> staging_bytes) const {
  Job job;
  job.io.source = source_;
  job.scanned = scanned_;
  job.record.set_id(1);
  job.record.set_memory(memory);
  if (selection_.has_value()) {
    job.record.mutable_selection()->mutable_tensors()->Assign(selection_->begin(),
                                                              selection_->end());
  }
  v1::LoadRequest& request = *job.record.mutable_request();
  request.set_name("weights");
  *request.mutable_spec() = spec_;
  if (staging_bytes.has_value()) request.mutable_spec()->set_staging_bytes(*staging_bytes);
  return job;
}

std::string ReportJson(v1::Report report) {
  report.clear_name();
  report.clear_version();
  return ToJson(report);
}

}  // namespace weightlift
