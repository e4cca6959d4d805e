#include "loader/cache/file_pass.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "base/units.h"
#include "loader/cache/hashes.h"
#include "loader/storage/address.h"
#include "loader/storage/local/local_storage.h"

namespace weightlift {
namespace {

// The size of the reads of a file in order, and how many are in flight.
constexpr uint64_t kLocalPieceBytes = kMiB;
constexpr uint64_t kLocalPieces = 4;
constexpr uint64_t kRemotePieceBytes = 8 * kMiB;
constexpr uint64_t kRemotePieces = 16;

}  // namespace

FilePass::FilePass(const File& file, PublishedHash hash, std::unique_ptr<CacheWriter> writer)
    : file_(file),
      hash_(std::move(hash)),
      hasher_(hash_.empty() ? HashAlgorithm::kCrc64Nvme : hash_.algorithm),
      writer_(std::move(writer)) {
  if (hash_.algorithm != HashAlgorithm::kGitBlob) return;
  const std::string header = absl::StrCat("blob ", file.size()) + '\0';
  hasher_.Add(std::as_bytes(std::span(header)));
}

absl::StatusOr<uint64_t> FilePass::Resume() {
  std::vector<std::byte> piece;
  for (uint64_t at = 0; at < writer_->size(); at += piece.size()) {
    piece.resize(std::min(writer_->size() - at, kLocalPieceBytes));
    WL_RETURN_IF_ERROR(writer_->ReadBack(at, piece));
    hasher_.Add(piece);
  }
  return writer_->size();
}

void FilePass::Add(std::span<const std::byte> bytes) {
  hasher_.Add(bytes);
  if (writer_ == nullptr) return;
  if (absl::Status status = writer_->Append(bytes); !status.ok()) GiveUpCaching(std::move(status));
}

// On a full disk, a start of the file is worth less than its room.
void FilePass::GiveUpCaching(absl::Status why) {
  cache_error_ = std::move(why);
  if (writer_ != nullptr) std::exchange(writer_, nullptr)->Discard();
}

absl::Status FilePass::Finish() {
  WL_RETURN_IF_ERROR(file_.CheckUnchanged());
  WL_ASSIGN_OR_RETURN(const PublishedHash found, hasher_.FinishAsHex());
  if (!hash_.empty() && found != hash_) {
    if (writer_ != nullptr) std::exchange(writer_, nullptr)->Discard();
    return Mismatch(found.hex);
  }
  RememberPassed(file_, hash_);
  if (writer_ != nullptr) cache_error_ = Keep(found);
  writer_ = nullptr;
  return absl::OkStatus();
}

absl::Status FilePass::Keep(const PublishedHash& found) {
  WL_ASSIGN_OR_RETURN(const std::string path, writer_->Commit(found));
  WL_ASSIGN_OR_RETURN(const std::unique_ptr<File> copy, OpenLocalFile(path, file_.path()));
  RememberPassed(*copy, found);
  return absl::OkStatus();
}

absl::Status FilePass::Mismatch(const std::string& found) const {
  const File* local = file_.local_copy();
  std::string cure = "the store holds other bytes, or a mirror or a proxy has sent them";
  if (local != nullptr && (IsAddress(file_.path()) || !HashOfLinkedBlob(file_.path()).empty())) {
    cure = absl::StrCat("remove ", Printable(local->RealPath().value_or(file_.path())),
                        " and fetch it again");
  } else if (local != nullptr) {
    cure = "it has changed since it was saved, so copy it again";
  }
  return absl::DataLossError(
      absl::StrCat(Printable(file_.path()), " does not match its hash, ", hash_.Text(),
                   ": its bytes give ", found, "; ", cure,
                   ". If it was changed on purpose, pass --no-verify (verify=False in Python)"));
}

absl::Status ReadInOrder(Storage& storage, const File& file, Range range,
                         const std::stop_token& stop,
                         absl::FunctionRef<absl::Status(std::span<const std::byte>)> take) {
  if (range.empty()) return absl::OkStatus();
  const bool is_local = file.local_copy() != nullptr;
  const uint64_t step = is_local ? kLocalPieceBytes : kRemotePieceBytes;
  const uint64_t pieces = CeilDiv(range.size(), step);
  const uint64_t depth = std::min(pieces, is_local ? kLocalPieces : kRemotePieces);
  std::vector<std::vector<std::byte>> buffers(depth);
  std::vector<bool> filled(depth);
  Fallbacks unreported;
  const std::unique_ptr<ReadQueue> queue = storage.NewQueue(static_cast<int>(depth), unreported);
  const auto submit = [&](uint64_t piece) {
    const uint64_t tag = piece % depth;
    const uint64_t offset = range.begin + piece * step;
    buffers[tag].resize(std::min(step, range.end - offset));
    filled[tag] = false;
    return queue->Submit(static_cast<int>(tag), file, Route::kBuffered, offset,
                         std::array{std::span(buffers[tag])});
  };
  const std::stop_callback abort(stop, [&] { queue->Abort(); });
  for (uint64_t piece = 0; piece < depth; ++piece) WL_RETURN_IF_ERROR(submit(piece));
  for (uint64_t piece = 0; piece < pieces; ++piece) {
    if (stop.stop_requested()) return absl::CancelledError("the load was cancelled");
    while (!filled[piece % depth]) {
      WL_ASSIGN_OR_RETURN(const int tag, queue->Wait());
      filled[tag] = true;
    }
    WL_RETURN_IF_ERROR(take(buffers[piece % depth]));
    if (piece + depth < pieces) WL_RETURN_IF_ERROR(submit(piece + depth));
  }
  return absl::OkStatus();
}

absl::Status CheckWholeFile(Storage& storage, const File& file, const PublishedHash& hash,
                            const std::stop_token& stop,
                            absl::FunctionRef<void(uint64_t)> on_bytes) {
  FilePass pass(file, hash);
  WL_RETURN_IF_ERROR(
      ReadInOrder(storage, file, {0, file.size()}, stop, [&](std::span<const std::byte> bytes) {
        pass.Add(bytes);
        on_bytes(bytes.size());
        return absl::OkStatus();
      }));
  return pass.Finish();
}

}  // namespace weightlift
