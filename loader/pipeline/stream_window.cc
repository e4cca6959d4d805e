#include "loader/pipeline/stream_window.h"

#include <utility>

#include "base/status.h"

namespace weightlift {

StreamWindow::StreamWindow(std::span<const uint64_t> bytes, uint32_t devices) : devices_(devices) {
  bytes_left_.reserve(bytes.size());
  for (const uint64_t each : bytes) bytes_left_.push_back(each * devices);
}

void StreamWindow::Provide(std::span<const Address> addresses) {
  {
    const std::scoped_lock lock(mutex_);
    addresses_.insert(addresses_.end(), addresses.begin(), addresses.end());
  }
  more_provided_.notify_all();
}

std::optional<absl::StatusOr<bool>> StreamWindow::Take(absl::Duration timeout) {
  std::unique_lock lock(mutex_);
  if (taken_ == bytes_left_.size()) return absl::OutOfRangeError("the stream is over");
  const auto decided = [&] { return bytes_left_[taken_] == 0 || !error_.ok(); };
  if (!decided() && (timeout == absl::ZeroDuration() ||
                     !next_is_whole_.wait_for(lock, absl::ToChronoNanoseconds(timeout), decided))) {
    return std::nullopt;
  }
  if (bytes_left_[taken_] > 0) return error_;
  const auto overflow = overflows_.find(taken_);
  if (overflow != overflows_.end()) WL_RETURN_IF_ERROR(overflow->second);
  ++taken_;
  return overflow != overflows_.end();
}

void StreamWindow::Fail(const absl::Status& error) {
  const std::scoped_lock lock(mutex_);
  error_.Update(error);
  next_is_whole_.notify_all();
}

uint32_t StreamWindow::provided() const {
  const std::scoped_lock lock(mutex_);
  return addresses_.size() / devices_;
}

bool StreamWindow::AwaitMore(uint32_t tensors, const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  return tensors < bytes_left_.size() &&
         more_provided_.wait(lock, stop, [&] { return addresses_.size() / devices_ > tensors; });
}

void StreamWindow::Place(Block& block) const {
  const std::scoped_lock lock(mutex_);
  for (Put& put : block.puts) put.copy.to += addresses_[size_t{put.target} * devices_ + put.device];
}

void StreamWindow::NoteOverflow(uint32_t target, absl::Status verdict) {
  const std::scoped_lock lock(mutex_);
  overflows_[target] = std::move(verdict);
}

void StreamWindow::Complete(const Block& block) {
  std::unique_lock lock(mutex_);
  for (const Put& put : block.puts) bytes_left_[put.target] -= put.copy.ResultBytes();
  if (taken_ == bytes_left_.size() || bytes_left_[taken_] > 0) return;
  lock.unlock();
  next_is_whole_.notify_all();
}

}  // namespace weightlift
