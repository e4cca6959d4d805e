// Which host has which of a checkpoint's files, and which of those it may read.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "loader/checkpoint/manifest.h"
#include "weightlift/internal/control.pb.h"

namespace weightlift {

// The evidence that each host's files are the scanned ones. A host may read a file if it scanned
// the checkpoint, if its file is the very one that was scanned, or if its hash equals that of a
// reference host: a host of the first two kinds. Each hash is of a whole file.
class FileProofs {
 public:
  // `manifest` outlives this.
  FileProofs(const Manifest& manifest, uint32_t hosts, uint32_t scanner);

  absl::Status SetView(uint32_t host, const internal::StorageView& view);
  // Null until SetView for that host.
  const internal::StorageView* ViewOf(uint32_t host) const;
  // Call it when another process has taken the host's rank.
  void Forget(uint32_t host);

  bool MayRead(uint32_t host, uint32_t file) const;
  // Whether the host may read the file, if need be after hashing it.
  bool Has(uint32_t host, uint32_t file) const;
  // FAILED_PRECONDITION or NOT_FOUND unless a host with a view may read all the files that it
  // wants.
  absl::Status CheckReadsAll(uint32_t host) const;
  // FAILED_PRECONDITION if the host was told to hash a file that then had no reference host. It
  // would take that file for proven, and might later reload from it.
  absl::Status CheckCompared(uint32_t host) const;

  // Has the host's file compared, if it is unproven and there may be a hash to compare it with.
  void Require(uint32_t host, uint32_t file);
  // Has a reference host hash every file, for hosts that are yet to come.
  void HashAllFiles();
  // Asks a reference host that is `at_hand` for each hash that is needed. If there is none and no
  // host is `expected`, the file stays unproven.
  void RequestReferenceHashes(absl::FunctionRef<bool(uint32_t host)> at_hand, bool expected);
  // From now on there are no reference hosts, only the hashes that are known.
  void Close();

  // The files that the host has yet to hash.
  const std::set<uint32_t>& Unhashed(uint32_t host) const { return copies_[host].unhashed; }
  // Whether the host has hashed those files, and all its hashes have been compared.
  bool IsSettled(uint32_t host) const;

  // A host whose file differs from the scanned one.
  struct Mismatch {
    uint32_t host;
    absl::Status error;
  };
  // Takes a host's hashes. Those of a reference host may reveal a mismatch on another host.
  std::optional<Mismatch> Receive(uint32_t host, const internal::WorkerMessage::Hashed& hashed);

 private:
  enum class Standing : uint8_t { kLacking, kUnproven, kProven };

  // One host's copy of the checkpoint.
  struct Copy {
    std::optional<internal::StorageView> view;
    std::vector<Standing> files;  // Empty without a view.
    std::set<uint32_t> unhashed;
    // The files to compare, and its hashes of them.
    std::map<uint32_t, std::optional<uint64_t>> unsettled;
    // One such file whose comparison was given up.
    std::optional<uint32_t> uncompared;
  };

  // Whether the host has the file even if its view does not list it.
  bool Vouches(uint32_t host, uint32_t file) const;
  // The file's name and the host's checkpoint path, for messages.
  std::string PathOn(const internal::StorageView& view, uint32_t file) const;
  absl::Status Uncompared(uint32_t file) const;
  std::optional<Mismatch> Compare(uint32_t host);
  void GiveUp(uint32_t file);

  const Manifest& manifest_;
  std::optional<uint32_t> scanner_;
  std::vector<Copy> copies_;                     // By host.
  std::vector<std::optional<uint64_t>> hashes_;  // By file.
  // The files whose hashes are needed, and the reference host that has been asked.
  std::map<uint32_t, std::optional<uint32_t>> needed_;
  bool closed_ = false;
};

}  // namespace weightlift
