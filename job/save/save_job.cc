#include "job/save/save_job.h"

#include <map>
#include <utility>

#include "absl/strings/strip.h"
#include "base/status.h"
#include "base/units.h"
#include "loader/checkpoint/messages.h"
#include "loader/storage/address.h"
#include "loader/storage/local/local_folder.h"
#include "loader/storage/registry.h"
#include "loader/storage/s3/s3_folder.h"

namespace weightlift {
namespace {

constexpr uint64_t kLeastStagingBytes = 256 * kKiB;

}  // namespace

SaveJob::SaveJob(std::shared_ptr<GroupSession> session, SaveOptions options,
                 std::shared_ptr<Device> host_memory, Devices gpus)
    : session_(std::move(session)),
      options_(std::move(options)),
      host_memory_(std::move(host_memory)),
      gpus_(std::move(gpus)),
      live_(std::make_shared<LiveStorage>(session_->rank())) {}

absl::Status SaveJob::OpenFolder() {
  const std::string& path = options_.path;
  const std::string shown = Printable(WithoutSecrets(path));
  if (path.empty() || path.ends_with(".safetensors") || path.ends_with(".json")) {
    return Refusal("a save goes to a folder, which ", Quote(shown), " does not name");
  }
  if (options_.staging_bytes < kLeastStagingBytes)
    return Refusal("a save needs staging_bytes of at least 256K");
  if (options_.max_file_bytes == 0) return Refusal("max_shard_size must be positive");
  if (SchemeOf(path) == "s3" && WithoutSecrets(path) == path) {
    WL_ASSIGN_OR_RETURN(folder_, NewS3Folder(path, UploadBytes(options_.staging_bytes)));
  } else if (IsAddress(path)) {
    return Refusal(
        "cannot save to ", shown,
        ": a save goes to a folder or to s3://BUCKET/PREFIX; save to a folder, and upload that");
  } else if (const size_t colon = path.find(":/");
             colon != std::string::npos && colon < path.find('/')) {
    return Refusal(
        "cannot save to ", shown,
        ": it looks like an address that has lost a slash, as it does in a pathlib.Path");
  } else {
    folder_ = NewLocalFolder(path);
  }
  storage_ = NewAnyStorage(path);
  if (session_->rank() == 0) leader_.emplace(options_, *storage_, *folder_);
  return absl::OkStatus();
}

absl::StatusOr<std::string> SaveJob::Describe(std::span<const LiveTensor> tensors) {
  WL_RETURN_IF_ERROR(OpenFolder());
  return DescribeHeld(tensors, *live_);
}

absl::StatusOr<std::string> SaveJob::Consult(const absl::StatusOr<std::string>& says, Step step,
                                             const std::stop_token& stop) {
  return session_->Consult(
      says, [&](const SaveLeader::Words& words) { return (leader_.value().*step)(words); }, stop);
}

absl::Status SaveJob::Agree(const absl::Status& own, const std::stop_token& stop) {
  const auto says = own.ok() ? absl::StatusOr<std::string>("") : own;
  return session_->Consult(says, [](SaveLeader::Words words) { return words; }, stop).status();
}

absl::Status SaveJob::Plan(std::span<const LiveTensor> tensors, const std::stop_token& stop) {
  WL_ASSIGN_OR_RETURN(const std::string journal,
                      Consult(Describe(tensors), &SaveLeader::Begin, stop));
  const bool sees_folder =
      storage_->Stat(absl::StrCat(absl::StripSuffix(options_.path, "/"), "/", journal)).ok();
  WL_ASSIGN_OR_RETURN(const std::string part,
                      Consult(sees_folder ? "yes" : "", &SaveLeader::Assign, stop));
  return part_.ParseFromString(part) ? absl::OkStatus()
                                     : absl::InternalError("rank 0's plan is malformed");
}

absl::Status SaveJob::Begin(std::span<const LiveTensor> tensors, bool snapshot,
                            const std::stop_token& stop) {
  const absl::Status planned = Plan(tensors, stop);
  if (!planned.ok()) End(/*failed=*/true, stop);
  if (planned.ok() && snapshot) snapshot_ = live_->Snapshot(part_.used());
  return planned;
}

absl::Status SaveJob::Fill(int round, std::byte* window, const std::stop_token& stop) {
  const auto views = std::make_shared<CallerViews>();
  internal::Boxes wanted;
  wanted.set_devices(1);
  std::map<uint32_t, internal::Boxes::Shard*> shards;
  for (const internal::SavePart::Slab& slab : part_.rounds(round).slabs()) {
    internal::Boxes::Shard*& shard = shards[slab.tensor()];
    if (shard == nullptr) {
      internal::Boxes::Kind& kind = *wanted.add_kinds();
      kind.add_tensors(slab.tensor());
      shard = kind.add_shards();
    }
    internal::Boxes::Box& box = *shard->add_boxes();
    *box.mutable_offsets() = slab.origin();
    *box.mutable_shape() = slab.shape();
    box.set_dtype(slab.dtype());
    views->Add(slab.tensor(), 0, reinterpret_cast<Address>(window + slab.at()));
  }
  Job job;
  job.io.source = {.storage = live_, .own_path = std::string(kLivePath)};
  job.io.destination = views;
  job.record.mutable_request()->set_name("weights");
  v1::LoadSpec& spec = *job.record.mutable_request()->mutable_spec();
  spec.set_checkpoint(kLivePath);
  spec.set_staging_bytes(part_.exchange_bytes());
  spec.set_allow_overflow(options_.allow_overflow);
  if (leader_.has_value()) {
    job.scanned = std::make_shared<const ScannedCheckpoint>(leader_->ManifestOf(round),
                                                            internal::WorkerMessage::Scanned());
  }
  return session_->Run(std::move(job), std::move(wanted), {host_memory_}, stop).status;
}

absl::StatusOr<internal::SaveReport> SaveJob::WriteAndCommit(const std::stop_token& stop) {
  WindowWriter& writer = writer_.emplace(part_, folder_.get());
  absl::Status own = snapshot_;
  for (int round = 0; round < part_.rounds_size(); ++round) {
    const absl::StatusOr<std::byte*> window = writer.WindowOf(round);
    own.Update(window.status());
    WL_RETURN_IF_ERROR(Agree(own, stop));
    WL_RETURN_IF_ERROR(Fill(round, *window, stop));
    own = writer.Start(round);
  }
  own.Update(writer.Wait());
  const auto written =
      own.ok() ? absl::StatusOr<std::string>(writer.written().SerializeAsString()) : own;
  const absl::StatusOr<std::string> told = Consult(written, &SaveLeader::Commit, stop);
  if (own.ok() && session_->rank() > 0 && told.status().message() == "rank 0 has left") {
    return absl::UnavailableError(
        "rank 0 has left as the save was to take effect, so the folder holds the old checkpoint or "
        "the new one");
  }
  WL_RETURN_IF_ERROR(told.status());
  internal::SaveReport report;
  if (!report.ParseFromString(*told)) return absl::InternalError("rank 0's report is malformed");
  return report;
}

absl::StatusOr<internal::SaveReport> SaveJob::Finish(const std::stop_token& stop) {
  absl::StatusOr<internal::SaveReport> report = WriteAndCommit(stop);
  End(!report.ok(), stop);
  return report;
}

// No rank returns before the folder is free for the next save.
void SaveJob::End(bool failed, const std::stop_token& stop) {
  writer_.reset();
  live_.reset();
  if (failed) Agree(absl::OkStatus(), stop).IgnoreError();  // Then nobody is writing.
  leader_.reset();
  folder_.reset();
  Agree(absl::OkStatus(), stop).IgnoreError();
  session_->Leave(stop);
}

}  // namespace weightlift
