#include "loader/save/save_plan.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <set>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/units.h"

namespace weightlift {
namespace {

using internal::SavePart;

// Nothing is written while the first window fills, so windows start small and double.
constexpr uint64_t kFirstWindowBytes = 4 * kMiB;

// The largest files first, each to the idlest rank of the idlest machine.
std::vector<uint32_t> ChooseWriters(std::span<const SavedFile> files,
                                    std::span<const SavePlan::Rank> ranks) {
  std::vector<size_t> order(files.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t i) { return files[i].data_bytes; });
  std::map<std::string_view, uint64_t> of_machine;
  std::vector<uint64_t*> machine_loads;
  std::vector<uint32_t> able;
  for (uint32_t rank = 0; rank < ranks.size(); ++rank) {
    machine_loads.push_back(&of_machine[ranks[rank].machine]);
    if (ranks[rank].sees_folder) able.push_back(rank);
  }
  std::vector<uint64_t> loads(ranks.size());
  std::vector<uint32_t> writers(files.size());
  for (const size_t file : order) {
    const uint32_t rank = writers[file] = std::ranges::min(
        able, {}, [&](uint32_t one) { return std::pair(*machine_loads[one], loads[one]); });
    loads[rank] += files[file].data_bytes;
    *machine_loads[rank] += files[file].data_bytes;
  }
  return writers;
}

// Puts first the copy of each part that is nearest to its writer, and else the idlest rank's.
void ChooseCopies(SavePlan& plan, std::span<const SavePlan::Rank> ranks) {
  std::vector<uint64_t> loads(ranks.size());
  for (size_t file = 0; file < plan.files.size(); ++file) {
    const uint32_t writer = plan.writers[file].rank;
    const auto cost = [&](const SavedTensor::Part::Copy& copy) {
      return std::tuple(copy.rank != writer, ranks[copy.rank].machine != ranks[writer].machine,
                        loads[copy.rank]);
    };
    for (const size_t tensor : plan.files[file].tensors) {
      for (SavedTensor::Part& part : plan.merged.tensors[tensor].parts) {
        std::iter_swap(part.copies.begin(), std::ranges::min_element(part.copies, {}, cost));
        loads[part.copies.front().rank] += ElementCount(part.shape);
        plan.parts[part.copies.front().rank].add_used(part.copies.front().offset);
      }
    }
  }
}

// Cuts one writer's files into windows. A slab names its tensor by its number in the save.
class WindowCutter {
 public:
  WindowCutter(SavePart& part, uint64_t most_bytes) : part_(part), most_bytes_(most_bytes) {}

  void BeginFile(int file, uint64_t header_bytes) {
    file_ = file;
    offset_ = header_bytes;
    if (round_ == nullptr || at_ + 2 * kPageBytes > limit_) return BeginRound();
    BeginExtent();
  }

  // A slab is some steps along one dimension, each of which is small beside a window.
  void Add(size_t number, const SavedTensor& tensor) {
    if (tensor.bytes() == 0) return;
    size_t dim = 0;
    uint64_t step = tensor.shape.empty() ? tensor.bytes() : tensor.bytes() / tensor.shape[0];
    while (step > std::min(most_bytes_, kFirstWindowBytes) / 4) step /= tensor.shape[++dim];
    const uint64_t length = tensor.shape.empty() ? 1 : tensor.shape[dim];
    for (uint64_t done = 0; done * step < tensor.bytes();) {
      if (at_ + step > limit_) BeginRound();
      const uint64_t count = std::min((limit_ - at_) / step, length - done % length);
      AddSlab(number, tensor, dim, done, count);
      Advance(count * step);
      done += count;
    }
  }

 private:
  void BeginRound() {
    limit_ = std::min(round_ == nullptr ? kFirstWindowBytes : 2 * limit_, most_bytes_);
    round_ = part_.add_rounds();
    at_ = 0;
    BeginExtent();
  }

  // Its bytes lie within their pages as they will in the file, so they can be written directly.
  void BeginExtent() {
    at_ += (offset_ - at_) % kPageBytes;
    extent_ = round_->add_extents();
    extent_->set_file(file_);
    extent_->set_at(at_);
  }

  void AddSlab(size_t number, const SavedTensor& tensor, size_t dim, uint64_t first,
               uint64_t count) {
    Dims origin(tensor.shape.size());
    Dims shape = tensor.shape;
    for (size_t i = std::min(dim + 1, shape.size()); i-- > 0; first /= tensor.shape[i]) {
      origin[i] = first % tensor.shape[i];
      shape[i] = i == dim ? count : 1;
    }
    SavePart::Slab& slab = *round_->add_slabs();
    slab.set_tensor(number);
    slab.mutable_origin()->Assign(origin.begin(), origin.end());
    slab.mutable_shape()->Assign(shape.begin(), shape.end());
    slab.set_dtype(DTypeName(tensor.stored == DType::kF4 ? DType::kU8 : tensor.stored));
    slab.set_at(at_);
  }

  void Advance(uint64_t bytes) {
    at_ += bytes;
    offset_ += bytes;
    extent_->set_bytes(extent_->bytes() + bytes);
    part_.set_window_bytes(std::max(part_.window_bytes(), at_));
  }

  SavePart& part_;
  const uint64_t most_bytes_;
  SavePart::Round* round_ = nullptr;
  SavePart::Extent* extent_ = nullptr;
  uint64_t limit_ = 0;  // Of this round's window.
  uint64_t at_ = 0;     // In the window.
  int file_ = 0;
  uint64_t offset_ = 0;  // In the file.
};

// Also makes the round's slabs name their tensors by their places in the manifest.
absl::StatusOr<Manifest> ManifestOfRound(int round, SavePlan& plan) {
  std::set<size_t> numbers;
  for (SavePart& part : plan.parts) {
    if (part.rounds_size() == round) part.add_rounds();
    for (const SavePart::Slab& slab : part.rounds(round).slabs()) numbers.insert(slab.tensor());
  }
  std::vector<StoredTensor> sources;
  sources.reserve(numbers.size());
  for (const size_t number : numbers) sources.push_back(plan.merged.tensors[number].AsSource());
  WL_ASSIGN_OR_RETURN(Manifest manifest,
                      Manifest::Create(plan.merged.live_files, std::move(sources)));
  absl::flat_hash_map<std::string_view, uint32_t> places;
  for (const StoredTensor& tensor : manifest.tensors()) places.emplace(tensor.name, places.size());
  for (SavePart& part : plan.parts) {
    for (SavePart::Slab& slab : *part.mutable_rounds(round)->mutable_slabs()) {
      slab.set_tensor(places[plan.merged.tensors[slab.tensor()].name]);
    }
  }
  return manifest;
}

}  // namespace

absl::StatusOr<SavePlan> SavePlan::Create(MergedTensors merged, std::span<const Rank> ranks,
                                          const Options& options) {
  SavePlan plan{.merged = std::move(merged), .parts = std::vector<SavePart>(ranks.size())};
  const std::vector<SavedTensor>& tensors = plan.merged.tensors;
  plan.files = DivideIntoFiles(tensors, options.max_file_bytes,
                               std::ranges::count(ranks, true, &Rank::sees_folder));
  WL_RETURN_IF_ERROR(CheckLimit("the save", plan.files.size(), kMaxWeightFiles, "files"));
  std::vector<WindowCutter> cutters;
  for (SavePart& part : plan.parts) {
    part.set_exchange_bytes(ExchangeBytes(options.staging_bytes));
    cutters.emplace_back(part, WindowBytes(options.staging_bytes));
  }
  int rounds = 0;
  for (const uint32_t rank : ChooseWriters(plan.files, ranks)) {
    const SavedFile& file = plan.files[plan.writers.size()];
    SavePart& part = plan.parts[rank];
    plan.writers.push_back({rank, part.files_size()});
    SavePart::File& own = *part.add_files();
    own.set_header(HeaderOf(file, tensors, options.format, options.save_id));
    own.set_size(own.header().size() + file.data_bytes);
    cutters[rank].BeginFile(plan.writers.back().file, own.header().size());
    for (const size_t tensor : file.tensors) cutters[rank].Add(tensor, tensors[tensor]);
    rounds = std::max(rounds, part.rounds_size());
  }
  ChooseCopies(plan, ranks);
  for (int round = 0; round < rounds; ++round) {
    WL_ASSIGN_OR_RETURN(Manifest manifest, ManifestOfRound(round, plan));
    plan.manifests.push_back(std::make_shared<const Manifest>(std::move(manifest)));
  }
  return plan;
}

}  // namespace weightlift
