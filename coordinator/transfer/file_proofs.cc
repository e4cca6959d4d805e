#include "coordinator/transfer/file_proofs.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/text.h"

namespace weightlift {

FileProofs::FileProofs(const Manifest& manifest, uint32_t hosts, uint32_t scanner)
    : manifest_(manifest), scanner_(scanner), copies_(hosts), hashes_(manifest.files().size()) {}

absl::Status FileProofs::SetView(uint32_t host, const internal::StorageView& view) {
  std::vector files(hashes_.size(), Standing::kLacking);
  for (const auto& [list, standing] : {std::pair(&view.proven_files(), Standing::kProven),
                                       std::pair(&view.unproven_files(), Standing::kUnproven),
                                       std::pair(&view.missing_files(), Standing::kLacking)}) {
    for (const uint32_t file : *list) {
      if (file >= files.size()) return absl::InternalError("it lists a file that does not exist");
      files[file] = standing;
    }
  }
  // Else the scanner would vouch for other files than those that the manifest and the fingerprint
  // are of.
  if (scanner_ == host && !view.unproven_files().empty()) {
    return absl::DataLossError(
        absl::StrCat(PathOn(view, view.unproven_files(0)),
                     " changed after its header was read; load it when nothing is writing to it"));
  }
  copies_[host] = {.view = view, .files = std::move(files)};
  return absl::OkStatus();
}

std::string FileProofs::PathOn(const internal::StorageView& view, uint32_t file) const {
  return absl::StrCat(Printable(manifest_.files()[file].name), " of ", view.checkpoint());
}

const internal::StorageView* FileProofs::ViewOf(uint32_t host) const {
  const std::optional<internal::StorageView>& view = copies_[host].view;
  return view.has_value() ? &*view : nullptr;
}

void FileProofs::Forget(uint32_t host) {
  copies_[host] = {};
  if (scanner_ == host) scanner_.reset();
  for (auto& [file, reference_host] : needed_) {
    if (reference_host == host) reference_host.reset();
  }
}

bool FileProofs::Vouches(uint32_t host, uint32_t file) const {
  const std::optional<uint32_t>& holder = manifest_.files()[file].holder;
  return (holder.has_value() ? holder : scanner_) == host;
}

bool FileProofs::MayRead(uint32_t host, uint32_t file) const {
  const Copy& copy = copies_[host];
  return copy.view.has_value() && (Vouches(host, file) || copy.files[file] == Standing::kProven);
}

bool FileProofs::Has(uint32_t host, uint32_t file) const {
  const Copy& copy = copies_[host];
  return copy.view.has_value() && (Vouches(host, file) || copy.files[file] != Standing::kLacking);
}

absl::Status FileProofs::CheckReadsAll(uint32_t host) const {
  const internal::StorageView& view = *ViewOf(host);
  if (!view.missing_files().empty()) {
    return absl::NotFoundError(
        absl::StrCat("it lacks ", Printable(manifest_.files()[view.missing_files(0)].name),
                     ", and under the strategy local no other host sends it; repeat the load"));
  }
  for (const uint32_t file : view.unproven_files()) {
    if (!MayRead(host, file)) return Uncompared(file);
  }
  return absl::OkStatus();
}

absl::Status FileProofs::CheckCompared(uint32_t host) const {
  const std::optional<uint32_t>& file = copies_[host].uncompared;
  return file.has_value() ? Uncompared(*file) : absl::OkStatus();
}

absl::Status FileProofs::Uncompared(uint32_t file) const {
  return absl::FailedPreconditionError(
      absl::StrCat("its ", Printable(manifest_.files()[file].name),
                   " can no longer be compared with the file that the load was planned for; "
                   "repeat the load"));
}

void FileProofs::Require(uint32_t host, uint32_t file) {
  if (MayRead(host, file) || !Has(host, file)) return;
  if (!hashes_[file].has_value()) {
    if (closed_) return;
    needed_.try_emplace(file);
  }
  if (copies_[host].unsettled.try_emplace(file).second) copies_[host].unhashed.insert(file);
}

void FileProofs::HashAllFiles() {
  for (uint32_t file = 0; file < hashes_.size(); ++file) needed_.try_emplace(file);
}

void FileProofs::RequestReferenceHashes(absl::FunctionRef<bool(uint32_t)> at_hand, bool expected) {
  std::vector<uint32_t> hopeless;
  for (auto& [file, reference_host] : needed_) {
    if (reference_host.has_value() && at_hand(*reference_host)) continue;
    reference_host.reset();
    for (uint32_t i = 0; i < copies_.size() && !reference_host.has_value(); ++i) {
      const uint32_t host = (scanner_.value_or(0) + i) % copies_.size();
      if (!MayRead(host, file) || !at_hand(host)) continue;
      reference_host = host;
      copies_[host].unhashed.insert(file);
    }
    if (!reference_host.has_value() && !expected) hopeless.push_back(file);
  }
  for (const uint32_t file : hopeless) GiveUp(file);
}

void FileProofs::Close() {
  closed_ = true;
  while (!needed_.empty()) GiveUp(needed_.begin()->first);
}

void FileProofs::GiveUp(uint32_t file) {
  needed_.erase(file);
  for (Copy& copy : copies_) {
    copy.unhashed.erase(file);
    if (copy.unsettled.erase(file) > 0) copy.uncompared = file;
  }
}

bool FileProofs::IsSettled(uint32_t host) const {
  const Copy& copy = copies_[host];
  return copy.view.has_value() && copy.unhashed.empty() && copy.unsettled.empty();
}

std::optional<FileProofs::Mismatch> FileProofs::Receive(
    uint32_t host, const internal::WorkerMessage::Hashed& hashed) {
  Copy& copy = copies_[host];
  bool got_reference = false;
  for (int i = 0; i < std::min(hashed.files_size(), hashed.hashes_size()); ++i) {
    const uint32_t file = hashed.files(i);
    if (copy.unhashed.erase(file) == 0) continue;
    if (!MayRead(host, file)) {
      copy.unsettled[file] = hashed.hashes(i);
    } else if (needed_.erase(file) > 0) {
      hashes_[file] = hashed.hashes(i);
      got_reference = true;
    }
  }
  for (uint32_t other = 0; other < copies_.size(); ++other) {
    if (other != host && !got_reference) continue;
    if (std::optional<Mismatch> mismatch = Compare(other)) return mismatch;
  }
  return std::nullopt;
}

std::optional<FileProofs::Mismatch> FileProofs::Compare(uint32_t host) {
  Copy& copy = copies_[host];
  for (const auto& [file, hash] : copy.unsettled) {
    if (!hash.has_value() || !hashes_[file].has_value()) continue;
    if (hash != hashes_[file]) {
      return Mismatch{
          host, absl::FailedPreconditionError(absl::StrCat(
                    PathOn(*copy.view, file),
                    " differs from the file that the load was planned for: it has the same header "
                    "but other content, as another fine-tune would; give every host the same "
                    "version of the checkpoint"))};
    }
    copy.files[file] = Standing::kProven;
  }
  std::erase_if(copy.unsettled, [&](const auto& entry) { return MayRead(host, entry.first); });
  return std::nullopt;
}

}  // namespace weightlift
