#include "loader/checkpoint/assembly.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "base/status.h"
#include "loader/checkpoint/messages.h"
#include "loader/checkpoint/names.h"
#include "loader/checkpoint/tiling.h"

namespace weightlift {
namespace {

// The names that have a piece away from the origin.
absl::flat_hash_set<std::string> SplitTensors(const std::vector<Header>& headers) {
  absl::flat_hash_set<std::string> names;
  for (const Header& header : headers) {
    for (const Entry& entry : header.entries) {
      if (entry.origin && *entry.origin != Dims(entry.origin->size(), 0)) names.insert(entry.name);
    }
  }
  return names;
}

// The state of one call of AssembleTensors: the tensors so far, and the ranks that they came from.
class Assembler {
 public:
  Assembler(const Selection& selection, std::span<const StoredFile> files,
            std::vector<std::string>& warnings)
      : selection_(selection), files_(files), warnings_(warnings) {
    for (const StoredFile& file : files) {
      const auto name = ParseWeightsName(file.name.substr(file.name.rfind('/') + 1), "");
      ranks_.push_back(name ? name->rank.value_or(0) : 0);
      parts_.push_back(name ? name->part.value_or(0) : 0);
      if (ranks_.back() > 0) parts_by_rank_[ranks_.back()].insert(parts_.back());
    }
  }

  absl::StatusOr<Assembly> Run(std::vector<Header> headers) && {
    size_t entries = 0;
    for (size_t file = 0; file < headers.size(); ++file) {
      if (ranks_[file] <= 1) entries += headers[file].entries.size();  // Later ranks repeat names.
    }
    tensors_.reserve(entries);
    if (selection_.index) WL_RETURN_IF_ERROR(ApplyIndex(*selection_.index, headers));
    // The keys are the headers' names.
    absl::flat_hash_map<std::string_view, size_t> positions;
    positions.reserve(entries);
    for (uint32_t file = 0; file < headers.size(); ++file) {
      for (const Entry& entry : headers[file].entries) {
        const size_t position = positions.try_emplace(entry.name, tensors_.size()).first->second;
        WL_RETURN_IF_ERROR(Add(position, file, entry));
      }
    }
    for (size_t i = 0; i < tensors_.size(); ++i) {
      if (sources_[i].pieced) WL_RETURN_IF_ERROR(CheckWhole(tensors_[i]));
    }
    WL_RETURN_IF_ERROR(CheckRanks());
    return Assembly{.tensors = std::move(tensors_), .doubt = Doubt()};
  }

 private:
  // Where a tensor was found, counting empty pieces.
  struct Source {
    uint32_t first_file = 0;
    uint32_t files = 0;
    uint32_t last_rank = 0;
    bool pieced = false;
  };

  std::string Folder() const { return Printable(selection_.folder); }
  std::string Name(uint32_t file) const { return Printable(files_[file].name); }

  // Drops the entries that the index does not ask for.
  absl::Status ApplyIndex(const Index& index, std::vector<Header>& headers) {
    std::vector<std::string> unlisted;
    size_t found = 0;
    uint64_t bytes = 0;
    bool from_torch = true;
    const absl::flat_hash_set<std::string> split = SplitTensors(headers);
    for (uint32_t file = 0; file < headers.size(); ++file) {
      std::erase_if(headers[file].entries, [&](const Entry& entry) {
        bytes += entry.end - entry.begin;
        from_torch = from_torch && entry.origin;
        const auto listed = index.file_of.find(entry.name);
        if (listed == index.file_of.end()) {
          unlisted.push_back(entry.name);
          return true;
        }
        if (listed->second == file) {
          ++found;
          return false;
        }
        // The entry is a stale copy, unless it is another piece.
        return !entry.origin || !split.contains(entry.name);
      });
    }
    if (from_torch && index.total_size > bytes) {
      return Refusal(Printable(index.path), " counts ", *index.total_size,
                     " bytes of tensors, but its files hold ", bytes,
                     ", as when ranks overwrite each other's pieces; save it again with "
                     "save_distributed=True, or correct total_size if you edited the index");
    }
    if (found < index.file_of.size()) return RefuseAbsent(index, headers);
    // An index names one file a tensor, so by itself it may pass over the last ranks.
    const auto names_last_rank = [&](const std::string& name) {
      const auto listed = index.file_of.find(name);
      return listed != index.file_of.end() && ranks_[listed->second] == LastRank();
    };
    proven_by_index_ =
        LastRank() == 0 || index.total_size == bytes || std::ranges::any_of(split, names_last_rank);
    if (!unlisted.empty()) {
      std::ranges::sort(unlisted);
      unlisted.erase(std::ranges::unique(unlisted).begin(), unlisted.end());
      warnings_.push_back(absl::StrCat(
          Printable(index.path), " does not list ", Count(unlisted.size(), "tensor"),
          " of its files, left out: ", QuoteSome(unlisted), "; add to the index what should load"));
    }
    return absl::OkStatus();
  }

  static absl::Status RefuseAbsent(const Index& index, const std::vector<Header>& headers) {
    absl::flat_hash_set<std::pair<std::string_view, uint32_t>> present;
    for (uint32_t file = 0; file < headers.size(); ++file) {
      for (const Entry& entry : headers[file].entries) present.emplace(entry.name, file);
    }
    std::map<std::string_view, uint32_t> absent;
    for (const auto& [name, file] : index.file_of) {
      if (!present.contains({name, file})) absent[name] = file;
    }
    const auto& [name, file] = *absent.begin();
    return Refusal(
        Printable(index.path), " puts tensor ", Quote(name), " in ", Printable(index.files[file]),
        ", which does not hold it",
        absent.size() > 1 ? absl::StrCat(" (", absent.size(), " are missing in all)") : "",
        "; the index and the files are from different saves, so download them together");
  }

  absl::Status Add(size_t position, uint32_t file, const Entry& entry) {
    if (position == tensors_.size()) {
      tensors_.push_back({.name = entry.name, .dtype = entry.dtype, .shape = entry.shape});
      sources_.push_back({.first_file = file, .pieced = entry.origin.has_value()});
    } else if (!entry.origin || !sources_[position].pieced) {
      return Refusal(Folder(), ": tensor ", Quote(entry.name), " is in both ",
                     Name(sources_[position].first_file), " and ", Name(file),
                     ", and no index says which counts; give the path of one file, restore the "
                     "index, or move the stale file away");
    }
    StoredTensor& tensor = tensors_[position];
    Source& source = sources_[position];
    ++source.files;
    source.last_rank = std::max(source.last_rank, ranks_[file]);
    Piece piece = {.file = file,
                   .offset = files_[file].header_bytes + entry.begin,
                   .origin = entry.origin.value_or(Dims(entry.shape.size(), 0)),
                   .shape = entry.shape};
    if (entry.origin) {
      has_pieces_ = true;
      if (entry.dtype != tensor.dtype || entry.shape.size() != tensor.shape.size()) {
        return Refusal(Folder(), ": the pieces of tensor ", Quote(entry.name),
                       " differ in dtype or dimensions: ", DTypeName(tensor.dtype), " ",
                       FormatDims(tensor.shape), " in ", Name(source.first_file), ", but ",
                       DTypeName(entry.dtype), " ", FormatDims(entry.shape), " in ", Name(file),
                       "; keep only the files of one save in the folder");
      }
      if (!Extend(tensor, piece)) {
        return Refusal(Printable(JoinPath(selection_.folder, files_[file].name)), ": tensor ",
                       Quote(entry.name), " has saved_offsets ", FormatDims(*entry.origin),
                       ", which do not fit its shape ", FormatDims(entry.shape),
                       "; save the checkpoint again");
      }
    }
    if (entry.end > entry.begin) tensor.pieces.push_back(std::move(piece));
    return absl::OkStatus();
  }

  // Torch records no full shape, so a tensor reaches as far as its pieces do. Empty ones count:
  // they lie at its end, and so give away a piece that is missing before them.
  static bool Extend(StoredTensor& tensor, Piece& piece) {
    if (piece.origin.size() != piece.shape.size()) return false;
    // Torch's offsets count pairs of F4 along the last dimension, where headers count elements.
    if (tensor.dtype == DType::kF4 && !piece.origin.empty() &&
        __builtin_mul_overflow(piece.origin.back(), 2, &piece.origin.back())) {
      return false;
    }
    for (size_t d = 0; d < piece.shape.size(); ++d) {
      uint64_t end = 0;
      if (__builtin_add_overflow(piece.origin[d], piece.shape[d], &end)) return false;
      tensor.shape[d] = std::max(tensor.shape[d], end);
    }
    return CheckedBits(tensor.dtype, tensor.shape).has_value();
  }

  absl::Status CheckWhole(const StoredTensor& tensor) const {
    const absl::Status status = CheckTiling(tensor, files_);
    if (status.ok()) return absl::OkStatus();
    const std::optional<uint32_t> absent = FirstAbsentRank();
    return Refusal(Folder(), ": tensor ", Quote(tensor.name),
                   " of a sharded torch save: ", status.message(),
                   absent ? ", and there is no " + RankFiles(*absent) : "",
                   "; put every rank's files from one save (made with save_distributed=True), and "
                   "no others, in one folder");
  }

  static std::string RankFiles(uint32_t rank) {
    return absl::StrCat("shard-", absl::Dec(rank, absl::kZeroPad5), "-*");
  }

  std::optional<uint32_t> FirstAbsentRank() const {
    uint32_t expected = 1;
    for (const auto& [rank, parts] : parts_by_rank_) {
      if (rank != expected) return expected;
      ++expected;
    }
    return std::nullopt;
  }

  // The highest rank in a file's name, or 0 if no name gives one.
  uint32_t LastRank() const { return parts_by_rank_.empty() ? 0 : parts_by_rank_.rbegin()->first; }

  // Looks for losses that leave no gap.
  absl::Status CheckRanks() {
    const uint32_t ranks = LastRank();
    const bool spans_all =
        std::ranges::any_of(sources_, [&](const Source& source) { return source.files == ranks; });
    for (size_t i = 0; spans_all && i < sources_.size(); ++i) {
      // A tensor is suspect if it is spread over the first ranks, and no axis of a mesh over all
      // ranks could have their number.
      const Source& source = sources_[i];
      if (source.files != source.last_rank || ranks % source.files == 0) continue;
      if (tensors_[i].pieces.size() < source.files) continue;  // An empty piece marks its end.
      const uint32_t next = source.last_rank + 1;
      const uint32_t part = parts_[source.first_file];
      if (parts_by_rank_[next].contains(part)) continue;
      return Refusal(Folder(), ": tensor ", Quote(tensors_[i].name), " has pieces from ",
                     source.files, " of ", ranks, " ranks, and part ", part, " of ",
                     RankFiles(next), " is missing; copy every rank's files into the folder");
    }
    return absl::OkStatus();
  }

  std::string Doubt() const {
    if (proven_by_index_ || (!has_pieces_ && parts_by_rank_.empty())) return "";
    const std::optional<uint32_t> absent = FirstAbsentRank();
    return absl::StrCat(
        "it is a sharded torch save",
        parts_by_rank_.empty() ? "" : " with files from " + Count(parts_by_rank_.size(), "rank"),
        absent ? " and no " + RankFiles(*absent) : "",
        ", and torch records neither full shapes nor the number of ranks");
  }

  const Selection& selection_;
  const std::span<const StoredFile> files_;
  std::vector<std::string>& warnings_;
  bool has_pieces_ = false;
  bool proven_by_index_ = false;
  // The rank and the part that each file's name gives, or 0.
  std::vector<uint32_t> ranks_;
  std::vector<uint32_t> parts_;
  std::map<uint32_t, std::set<uint32_t>> parts_by_rank_;
  std::vector<StoredTensor> tensors_;
  std::vector<Source> sources_;  // One for each of `tensors_`.
};

}  // namespace

absl::StatusOr<Assembly> AssembleTensors(const Selection& selection,
                                         std::span<const StoredFile> files,
                                         std::vector<Header> headers,
                                         std::vector<std::string>& warnings) {
  return Assembler(selection, files, warnings).Run(std::move(headers));
}

}  // namespace weightlift
