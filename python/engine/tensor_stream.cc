#include "python/engine/tensor_stream.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <new>
#include <utility>

#include "base/status.h"
#include "base/text.h"
#include "job/local_job.h"
#include "loader/plan/spec.h"

namespace weightlift {
namespace {

// Less than this gets no mapping of its own: a process may have only so many, and on a GPU each
// takes 2 MiB.
constexpr uint64_t kOwnMapping = kMiB;
// A smaller staging budget all goes to the pipeline.
constexpr uint64_t kLeastBudgetToShare = 4 * kMiB;

std::vector<uint64_t> StartsOf(const Checkpoint& checkpoint) {
  std::vector<uint64_t> starts(1);
  for (size_t i = 0; i < checkpoint.size(); ++i) {
    starts.push_back(starts.back() + ElementCount(checkpoint.Stored(i).shape) *
                                         DTypeBits(checkpoint.TypeOf(i)) / 8);
  }
  return starts;
}

std::vector<uint64_t> SizesOf(std::span<const uint64_t> starts) {
  std::vector<uint64_t> sizes(starts.size() - 1);
  std::ranges::transform(starts.subspan(1), starts, sizes.begin(), std::minus());
  return sizes;
}

HeldBytes FromHeap(DeviceName device, uint64_t bytes, uint64_t alignment) {
  if (bytes == 0) return {.device = device};
  const auto aligned = static_cast<std::align_val_t>(std::max<uint64_t>(alignment, 64));
  void* memory = ::operator new(bytes, aligned);
  return {.owner = std::shared_ptr<void>(
              memory, [aligned](void* freed) { ::operator delete(freed, aligned); }),
          .device = device,
          .address = std::bit_cast<Address>(memory),
          .size = bytes};
}

}  // namespace

TensorStream::TensorStream(std::shared_ptr<const Checkpoint> checkpoint, Options options,
                           Devices devices)
    : checkpoint_(std::move(checkpoint)),
      options_(std::move(options)),
      devices_(std::move(devices)),
      tensors_(checkpoint_->size()),
      starts_(StartsOf(*checkpoint_)),
      spare_(devices_.size()),
      window_(SizesOf(starts_), devices_.size()) {}

TensorStream::~TensorStream() {
  job_ = {};
  coming_.clear();
  if (slabs_ != nullptr) slabs_->Close();
}

absl::StatusOr<std::shared_ptr<TensorStream>> TensorStream::Start(
    std::shared_ptr<const Checkpoint> checkpoint, const Options& options,
    const std::stop_token& stop) {
  WL_ASSIGN_OR_RETURN(Devices devices, OpenNamedDevices(options.devices));
  auto stream = std::make_shared<TensorStream>(std::move(checkpoint), options, std::move(devices));
  WL_ASSIGN_OR_RETURN(const uint64_t staging_bytes, stream->Budget());
  if (!options.callers_memory) WL_RETURN_IF_ERROR(stream->AllocateDue(/*asking=*/false));
  Job job = stream->checkpoint_->NewJob(internal::LoadRecord::STREAM, staging_bytes);
  job.io.destination = {std::shared_ptr<void>(), stream.get()};
  job.timeouts.stall = absl::InfiniteDuration();  // The consumer takes its time.
  stream->job_ =
      std::jthread([self = stream.get(), job](const std::stop_token& own) { self->Run(job, own); });
  std::unique_lock lock(stream->mutex_);
  stream->changed_.wait(lock, stop, [&] { return stream->open_ || stream->result_.has_value(); });
  if (!stream->open_ && stream->result_.has_value()) WL_RETURN_IF_ERROR(stream->result_->status);
  return stream;
}

absl::StatusOr<uint64_t> TensorStream::Budget() {
  const uint32_t prefetch = std::min<uint64_t>(options_.prefetch, tensors_);
  uint64_t window = 0;
  for (uint32_t first = 0; first < tensors_ && !options_.callers_memory; ++first) {
    window = std::max(window, BytesOf(first, std::min(first + 1 + prefetch, tensors_)));
  }
  WL_RETURN_IF_ERROR(CheckRoom(devices_, window));

  // Half of the budget is for reading ahead. Where the CPU is the limit, half of that is better
  // spent on keeping dropped memory for use again.
  const uint64_t budget = options_.staging_bytes.value_or(PlanOptions().staging_bytes);
  uint64_t share = prefetch == 0 || budget < kLeastBudgetToShare ? 0 : budget / 2;
  const uint64_t for_pipeline = budget - share;
  for (const std::shared_ptr<Device>& device : devices_) {
    WL_ASSIGN_OR_RETURN(const uint64_t free, FreeBytesOn(*device));
    share = std::min(share, (free - std::min(free, window)) / 4);
  }
  const bool on_host = devices_.front()->info().kind == DeviceKind::kCpu;
  const uint64_t spare = on_host && !checkpoint_->remote() ? share / 2 : 0;
  ahead_bytes_ = (share - spare) / (on_host ? devices_.size() : 1);
  slabs_ = std::make_shared<SlabPool>(spare);

  for (uint32_t first = 0, end = 1; first < tensors_; first = end++) {
    while (ahead_bytes_ > 0 && end < tensors_ && BytesOf(first, end + 1) <= ahead_bytes_ / 4) ++end;
    batch_ends_.resize(end, end);
  }
  return for_pipeline;
}

void TensorStream::Run(Job job, const std::stop_token& stop) {
  JobResult result;
  try {
    result = RunLocalJob(std::move(job), devices_, stop,
                         [&](const absl::Status& status) { window_.Fail(status); });
  } catch (const std::bad_alloc&) {
    result.status = absl::ResourceExhaustedError("out of host memory");
    window_.Fail(result.status);
  }
  const std::scoped_lock lock(mutex_);
  result_ = std::move(result);
  changed_.notify_all();
}

absl::StatusOr<Weights> TensorStream::Open(const Request& request) {
  const std::scoped_lock lock(mutex_);
  open_ = true;
  changed_.notify_all();
  return Weights::Stream(request.plan, request.devices, window_);
}

TensorStream::Due TensorStream::DueNow(bool asking) const {
  const uint64_t last =
      handed_ + std::min<uint64_t>(options_.prefetch, tensors_) + (asking ? 1 : 0);
  const uint32_t required = std::clamp<uint64_t>(last, provided_, tensors_);
  if (ahead_bytes_ == 0 || required == 0) return {required - provided_, required - provided_};
  uint32_t wanted = batch_ends_[required - 1];
  while (wanted < tensors_ && BytesOf(handed_, batch_ends_[wanted]) <= ahead_bytes_)
    wanted = batch_ends_[wanted];
  return {required - provided_, wanted - provided_};
}

void TensorStream::Provide(std::span<const Address> addresses, bool last_of_room) {
  provided_ += addresses.size() / devices_.size();
  window_.Provide(addresses);
  if (last_of_room) ahead_bytes_ = 0;
}

absl::Status TensorStream::AllocateDue(bool asking) {
  const bool on_host = devices_.front()->info().kind == DeviceKind::kCpu;
  std::vector<Address> addresses;
  for (Due due = DueNow(asking); due.wanted > 0; due = DueNow(asking)) {
    const uint32_t end = on_host && ahead_bytes_ > 0 ? batch_ends_[provided_] : provided_ + 1;
    std::vector<std::vector<HeldBytes>> by_device;
    absl::Status status;
    for (size_t device = 0; device < devices_.size() && status.ok(); ++device) {
      WL_ASSIGN_OR_RETURN(const DeviceName name, DeviceName::Parse(devices_[device]->info().name));
      auto memory = on_host ? AllocateOnHost(end, name) : AllocateOnGpu(device);
      status = memory.status();
      if (status.ok()) by_device.push_back(*std::move(memory));
    }
    if (!status.ok() && std::exchange(ahead_bytes_, 0) > 0) continue;  // Less may still fit.
    WL_RETURN_IF_ERROR(Annotate(status, Quote(checkpoint_->Stored(provided_).name)));
    addresses.clear();
    for (uint32_t tensor = 0; tensor < end - provided_; ++tensor) {
      for (std::vector<HeldBytes>& memory : by_device) {
        addresses.push_back(coming_.emplace_back(std::move(memory[tensor])).address);
      }
    }
    Provide(addresses, /*last_of_room=*/false);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<HeldBytes>> TensorStream::AllocateOnHost(uint32_t end,
                                                                    DeviceName device) {
  std::vector<Range> parts;
  std::vector<HeldBytes> small;
  for (uint32_t tensor = provided_; tensor < end; ++tensor) {
    const uint64_t bytes = BytesOf(tensor, tensor + 1);
    const uint64_t alignment =
        std::max(options_.alignment, CeilDiv(DTypeBits(checkpoint_->TypeOf(tensor)), 8));
    if (BytesOf(provided_, end) < kOwnMapping) {
      small.push_back(FromHeap(device, bytes, alignment));
      continue;
    }
    // At its file offset modulo the page size, direct reads can land in it.
    const auto& pieces = checkpoint_->Stored(tensor).pieces;
    uint64_t begin = parts.empty() ? 0 : parts.back().end;
    if (!pieces.empty() && pieces.front().offset % alignment == 0 &&
        (begin == 0 || bytes >= kOwnMapping)) {
      begin += (pieces.front().offset - begin) % kPageBytes;
    }
    begin = RoundUp(begin, alignment);
    parts.push_back({begin, begin + bytes});
  }
  return parts.empty() ? small : slabs_->Allocate(parts, device, fallbacks_);
}

absl::StatusOr<std::vector<HeldBytes>> TensorStream::AllocateOnGpu(size_t device) {
  const uint64_t bytes = BytesOf(provided_, provided_ + 1);
  const uint64_t taken = RoundUp(bytes, kCudaAlignment);
  HeldBytes own;
  HeldBytes& memory = bytes == 0 || bytes >= kOwnMapping ? own : spare_[device];
  if (bytes == 0 || memory.size < taken) {
    WL_ASSIGN_OR_RETURN(memory, AllocateHeld(devices_[device], taken, fallbacks_));
  }
  std::vector<HeldBytes> part{PartOf(memory, 0, bytes)};
  memory = PartOf(memory, taken, memory.size - taken);
  return part;
}

std::optional<absl::StatusOr<TensorStream::Item>> TensorStream::Next(absl::Duration timeout) {
  const std::optional<absl::StatusOr<bool>> overflowed = window_.Take(timeout);
  if (!overflowed.has_value()) return std::nullopt;
  WL_RETURN_IF_ERROR(overflowed->status());
  Item item;
  if (**overflowed) item.warnings.push_back(OverflowWarning({checkpoint_->Stored(handed_).name}));
  for (size_t i = 0; i < devices_.size() && !options_.callers_memory; ++i, coming_.pop_front()) {
    item.replicas.push_back(std::move(coming_.front()));
  }
  ++handed_;
  return item;
}

std::optional<absl::StatusOr<v1::Report>> TensorStream::Finish(absl::Duration timeout) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, absl::ToChronoNanoseconds(timeout), [&] { return result_.has_value(); });
  if (!result_.has_value()) return std::nullopt;
  WL_RETURN_IF_ERROR(result_->status);
  v1::Report report = result_->report;
  for (std::string& note : fallbacks_.notes())
    report.mutable_hosts(0)->add_fallbacks(std::move(note));
  return report;
}

}  // namespace weightlift
