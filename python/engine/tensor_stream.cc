#include "python/engine/tensor_stream.h"

#include <algorithm>
#include <bit>
#include <new>
#include <system_error>
#include <utility>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "base/no_thread.h"
#include "base/parallel.h"
#include "base/status.h"
#include "base/text.h"
#include "loader/device/numa.h"
#include "loader/pipeline/scatter_list.h"
#include "loader/plan/spec.h"

namespace weightlift {
namespace {

// Each has one read in flight, and a disk needs several however few the cores.
constexpr int kFewestReaders = 8;
constexpr int kMostReaders = 16;

// A smaller tensor gets no mapping of its own: a process may have only so many, and on a GPU each
// takes 2 MiB.
constexpr uint64_t kOwnMapping = kMiB;

HeldBytes FromHeap(DeviceName device, uint64_t bytes, uint64_t alignment) {
  const auto aligned = static_cast<std::align_val_t>(std::max<uint64_t>(alignment, 64));
  void* memory = ::operator new(bytes, aligned);
  return {.owner = std::shared_ptr<void>(
              memory, [aligned](void* freed) { ::operator delete(freed, aligned); }),
          .device = device,
          .address = std::bit_cast<Address>(memory),
          .size = bytes};
}

}  // namespace

// Sees one block at a time all the way to the devices.
class TensorStream::Reader {
 public:
  Reader(LocalLoad& load, StagingRing& ring, size_t slot) : load_(load), ring_(ring), slot_(slot) {}

  // Whether a cast made a finite value infinite.
  absl::StatusOr<bool> Carry(Block block, std::span<const Address> addresses) {
    const File& file = *load_.files[block.file];
    const Route route = file.RouteFor(block.range.begin, block.range.size(), load_.fallbacks);
    scatter_list_ =
        ScatterList(std::move(block), route, ring_.slot(slot_), load_.host->kind(), addresses);
    WL_RETURN_IF_ERROR(Read(file));
    if (ring_.NeedsPin(slot_)) ring_.PinSlot(slot_, *load_.devices.front(), load_.fallbacks);
    while (copies_.size() < load_.devices.size()) {
      WL_ASSIGN_OR_RETURN(auto queue, load_.devices[copies_.size()]->NewQueue());
      copies_.push_back(std::move(queue));
    }
    WL_RETURN_IF_ERROR(scatter_list_.ForEachPlane(
        [&](uint32_t device, const Plane& plane) { return copies_[device]->Put(plane); }));
    bool overflowed = false;
    for (const std::unique_ptr<CopyQueue>& queue : copies_) {
      WL_ASSIGN_OR_RETURN(const CopyQueue::Ticket ticket, queue->Mark());
      WL_RETURN_IF_ERROR(queue->Wait(ticket));
      WL_ASSIGN_OR_RETURN(const std::optional<uint32_t> label, queue->Overflowed());
      overflowed = overflowed || label.has_value();
    }
    return overflowed;
  }

 private:
  absl::Status Read(const File& file) {
    const uint64_t offset = scatter_list_.window().begin;
    if (scatter_list_.route() != Route::kDirect) return file.Read(offset, scatter_list_.scatter());
    if (reads_ == nullptr) reads_ = load_.storage->NewQueue(1, load_.fallbacks);
    WL_RETURN_IF_ERROR(reads_->Submit(0, file, Route::kDirect, offset, scatter_list_.scatter()));
    return reads_->Wait().status();
  }

  LocalLoad& load_;
  StagingRing& ring_;
  size_t slot_;
  ScatterList scatter_list_;
  std::unique_ptr<ReadQueue> reads_;
  std::vector<std::unique_ptr<CopyQueue>> copies_;
};

TensorStream::TensorStream(std::unique_ptr<LocalLoad> load, uint64_t prefetch)
    : load_(std::move(load)),
      host_(*load_->host),
      prefetch_(std::min<uint64_t>(prefetch, host_.plan().sharding().targets.size())),
      sources_(host_.plan().sharding().targets.size()),
      due_(prefetch_),
      spare_(load_->devices.size()) {
  for (const Plan::Source& source : host_.plan().sources()) {
    sources_[source.target].push_back(&source);
  }
}

TensorStream::~TensorStream() {
  for (std::jthread& reader : readers_) reader.request_stop();
}

absl::StatusOr<std::unique_ptr<TensorStream>> TensorStream::Start(std::unique_ptr<LocalLoad> load,
                                                                  uint64_t prefetch) {
  std::unique_ptr<TensorStream> stream(new TensorStream(std::move(load), prefetch));
  WL_RETURN_IF_ERROR(stream->StartReaders());
  return stream;
}

uint64_t TensorStream::LargestWindow() const {
  uint64_t largest = 0;
  uint64_t window = 0;
  for (uint32_t target = 0; target < sources_.size(); ++target) {
    window += host_.ShardBytes(target, 0);
    if (target > prefetch_) window -= host_.ShardBytes(target - prefetch_ - 1, 0);
    largest = std::max(largest, window);
  }
  return largest;
}

absl::Status TensorStream::StartReaders() {
  // Even empty tensors need a reader to begin them.
  const uint64_t slot_bytes = std::max(host_.staging().block_bytes, kPageBytes);
  const uint64_t count = std::clamp<uint64_t>(
      host_.staging().slots, 1, std::clamp(UsableCores(), kFewestReaders, kMostReaders));
  const uint64_t scratch =
      host_.devices().front().scratch_bytes > 0 ? count * kCastScratchBytes : 0;
  WL_RETURN_IF_ERROR(CheckRoom(load_->devices, LargestWindow() + scratch, count * slot_bytes));
  std::vector<Device*> devices;
  for (const std::shared_ptr<Device>& device : load_->devices) devices.push_back(device.get());
  const std::vector<int> cores = CoresNear(devices);
  const std::optional<int> node = cores.empty() ? std::nullopt : devices.front()->info().numa_node;
  WL_ASSIGN_OR_RETURN(
      staging_,
      StagingRing::Take({host_.kind(), slot_bytes, std::vector(count, node)}, load_->fallbacks));
  const auto read = [this, cores](const std::stop_token& stop, size_t slot) {
    const ScopedAffinity affinity(cores);
    absl::Status status;
    try {
      status = Work(slot, stop);
    } catch (const std::bad_alloc&) {
      status = absl::ResourceExhaustedError("out of host memory");
    }
    const std::scoped_lock lock(mutex_);
    status_.Update(status);
    arrived_.notify_all();
  };
  try {
    for (size_t slot = 0; slot < count; ++slot) readers_.emplace_back(read, slot);
  } catch (const std::system_error& error) {
    if (readers_.empty()) return NoThread(error);
  }
  return absl::OkStatus();
}

std::optional<absl::StatusOr<LocalLoad::Loaded>> TensorStream::Next(absl::Duration timeout) {
  std::unique_lock lock(mutex_);
  if (handed_ == sources_.size()) return absl::OutOfRangeError("the stream is over");
  due_ = handed_ + 1 + prefetch_;
  more_due_.notify_one();
  const auto whole = [&] { return !coming_.empty() && coming_.front().whole; };
  if (!arrived_.wait_for(lock, absl::ToChronoNanoseconds(timeout),
                         [&] { return whole() || !status_.ok(); })) {
    return std::nullopt;
  }
  if (!whole()) return status_;
  if (coming_.front().overflowed) {
    WL_RETURN_IF_ERROR(host_.plan().AcceptOverflow(coming_.front().target));
  }
  LocalLoad::Loaded loaded{.tensors = std::move(coming_.front().replicas)};
  if (coming_.front().overflowed) {
    loaded.warnings.push_back(
        OverflowWarning({host_.plan().TensorOf(coming_.front().target).name}));
  }
  coming_.pop_front();
  ++handed_;
  return loaded;
}

absl::Status TensorStream::Work(size_t slot, const std::stop_token& stop) {
  Reader reader(*load_, *staging_, slot);
  while (true) {
    WL_ASSIGN_OR_RETURN(std::optional<Chore> work, TakeChore(stop));
    if (!work.has_value()) return absl::OkStatus();
    const uint64_t bytes = work->block.range.size();
    WL_ASSIGN_OR_RETURN(const bool overflowed,
                        reader.Carry(std::move(work->block), work->tensor->addresses));
    WL_RETURN_IF_ERROR(Finish(*work->tensor, bytes, overflowed));
  }
}

bool TensorStream::HasBlocksLeft() const {
  return !coming_.empty() && coming_.back().source < sources_[coming_.back().target].size();
}

absl::StatusOr<std::optional<TensorStream::Chore>> TensorStream::TakeChore(
    const std::stop_token& stop) {
  const auto has_work = [&] { return HasBlocksLeft() || begun_ < std::min(due_, sources_.size()); };
  std::unique_lock lock(mutex_);
  while (more_due_.wait(lock, stop, has_work) && status_.ok() && !stop.stop_requested()) {
    if (!HasBlocksLeft()) {
      WL_RETURN_IF_ERROR(BeginTensor());
      continue;
    }
    Chore work{.tensor = &coming_.back(), .block = CutBlock(coming_.back())};
    // One wakes the next, so that a small tensor does not wake them all.
    if (has_work()) more_due_.notify_one();
    return work;
  }
  return std::nullopt;
}

absl::Status TensorStream::BeginTensor() {
  const auto target = static_cast<uint32_t>(begun_);
  Coming tensor{.target = target, .bytes_left = host_.plan().TensorOf(target).bytes()};
  for (size_t device = 0; device < load_->devices.size(); ++device) {
    absl::StatusOr<HeldBytes> memory = Allocate(target, device);
    WL_RETURN_IF_ERROR(Annotate(memory.status(), Quote(host_.plan().TensorOf(target).name)));
    tensor.addresses.push_back(memory->address);
    tensor.replicas.push_back(*std::move(memory));
  }
  tensor.whole = tensor.bytes_left == 0;
  if (tensor.whole) arrived_.notify_all();
  coming_.push_back(std::move(tensor));
  ++begun_;
  return absl::OkStatus();
}

absl::StatusOr<HeldBytes> TensorStream::Allocate(uint32_t target, size_t device) {
  const std::shared_ptr<Device>& on = load_->devices[device];
  const uint64_t bytes = host_.ShardBytes(target, 0);
  const bool host_memory = host_.kind() == DeviceKind::kCpu;
  const uint64_t alignment =
      std::max(host_.plan().options().host_alignment,
               CeilDiv(DTypeBits(host_.plan().ShardSpecOf(target).dtype), 8));
  WL_ASSIGN_OR_RETURN(const DeviceName name, DeviceName::Parse(on->info().name));
  if (bytes == 0) return HeldBytes{.device = name};
  if (bytes >= kOwnMapping) {
    // At its file offset modulo the page size, direct reads can land in it.
    uint64_t lead = sources_[target].front()->offset % kPageBytes;
    if (!host_memory || lead % alignment != 0) lead = 0;
    WL_ASSIGN_OR_RETURN(const HeldBytes whole, AllocateHeld(on, lead + bytes, load_->fallbacks));
    return PartOf(whole, lead, bytes);
  }
  if (host_memory) return FromHeap(name, bytes, alignment);
  HeldBytes& spare = spare_[device];
  const uint64_t taken = RoundUp(bytes, kCudaAlignment);
  if (spare.size < taken) {
    WL_ASSIGN_OR_RETURN(spare, AllocateHeld(on, taken, load_->fallbacks));
  }
  HeldBytes part = PartOf(spare, 0, bytes);
  spare = PartOf(spare, taken, spare.size - taken);
  return part;
}

Block TensorStream::CutBlock(Coming& tensor) const {
  const Plan::Source& source = *sources_[tensor.target][tensor.source];
  const std::span<const Put> puts = host_.PutsOf(source);
  const uint64_t begin = source.offset + tensor.offset;
  const uint64_t piece_end = source.offset + puts.front().copy.SourceHull().end;
  const uint64_t slot_end = RoundDown(begin, kPageBytes) + host_.staging().block_bytes;
  const uint64_t end = std::min(
      piece_end, begin + RoundDown(slot_end - begin, host_.plan().CastOf(tensor.target).unit()));
  CHECK_GT(end, begin) << "a slot has no room for an element that lies across two pages";
  Block block{.file = source.file, .range = {.begin = begin, .end = end}};
  for (const Put& put : puts) {
    StridedCopy copy = put.copy;
    copy.from += source.offset;
    Clip(copy, block.range, [&](StridedCopy part) {
      block.puts.push_back(
          {.device = put.device, .copy = std::move(part), .target = tensor.target});
    });
  }
  tensor.offset = end == piece_end ? 0 : end - source.offset;
  if (end == piece_end) ++tensor.source;
  return block;
}

absl::Status TensorStream::Finish(Coming& tensor, uint64_t bytes, bool overflowed) {
  std::unique_lock lock(mutex_);
  tensor.bytes_left -= bytes;
  tensor.overflowed = tensor.overflowed || overflowed;
  if (tensor.bytes_left > 0) return absl::OkStatus();
  lock.unlock();
  for (const Plan::Source* source : sources_[tensor.target]) {
    WL_RETURN_IF_ERROR(load_->files[source->file]->CheckUnchanged());
  }
  lock.lock();
  tensor.whole = true;
  arrived_.notify_all();
  return absl::OkStatus();
}

}  // namespace weightlift
