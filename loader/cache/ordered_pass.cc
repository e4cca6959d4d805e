#include "loader/cache/ordered_pass.h"

#include <algorithm>
#include <utility>

#include "base/status.h"

namespace weightlift {

void OrderedPass::Expect(Range range) {
  const std::scoped_lock lock(mutex_);
  if (range.begin > expected_) pieces_.emplace(expected_, Piece{range.begin});
  expected_ = std::max(expected_, range.end);
}

absl::Status OrderedPass::Offer(Range window, Scatter bytes, const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  const uint64_t end = std::min(window.end, options_.file.size());
  pieces_.emplace(window.begin, Piece{end, {bytes.begin(), bytes.end()}});
  return Drain(lock, stop);
}

absl::Status OrderedPass::Complete(const std::stop_token& stop) {
  Expect({options_.file.size(), options_.file.size()});
  std::unique_lock lock(mutex_);
  return Drain(lock, stop);
}

absl::Status OrderedPass::Drain(std::unique_lock<std::mutex>& lock, const std::stop_token& stop) {
  if (std::exchange(draining_, true)) return error_;
  while (!ended_ && !pieces_.empty() && pieces_.begin()->first <= taken_) {
    const auto node = pieces_.extract(pieces_.begin());
    const auto& [end, spans] = node.mapped();
    if (end <= taken_) continue;
    const Range range{taken_, end};
    in_block_ = !spans.empty();
    lock.unlock();
    const absl::Status status = Take(range, node.key(), spans, stop);
    lock.lock();
    in_block_ = false;
    if (status.ok()) taken_ = end;
    if (!status.ok()) End(status);
    advanced_.notify_all();
  }
  if (ended_ || taken_ == options_.file.size()) pass_ = nullptr;
  draining_ = false;
  return error_;
}

absl::Status OrderedPass::Take(Range range, uint64_t spans_begin, Scatter spans,
                               const std::stop_token& stop) {
  if (pass_ == nullptr) pass_ = std::make_unique<FilePass>(options_.begin());
  if (spans.empty()) {
    const auto add = [&](std::span<const std::byte> bytes) {
      pass_->Add(bytes);
      return absl::OkStatus();
    };
    WL_RETURN_IF_ERROR(ReadInOrder(options_.storage, options_.file, range, stop, add));
  }
  uint64_t at = spans_begin;
  for (const std::span<std::byte> span : spans) {
    const Range part{std::max(at, range.begin), std::min(at + span.size(), range.end)};
    if (!part.empty()) pass_->Add(span.subspan(part.begin - at, part.size()));
    at += span.size();
  }
  return range.end == options_.file.size() ? options_.finish(*pass_) : absl::OkStatus();
}

absl::StatusOr<bool> OrderedPass::HasTaken(uint64_t end, bool wait, const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  const auto is_free = [&] {
    return taken_ >= std::min(end, options_.file.size()) || (ended_ && !in_block_);
  };
  if (wait && !advanced_.wait(lock, stop, is_free)) {
    End(absl::CancelledError("the load was cancelled"));
    advanced_.wait(lock, is_free);
  }
  if (!is_free()) return false;
  WL_RETURN_IF_ERROR(error_);
  return true;
}

void OrderedPass::Abandon() {
  const std::scoped_lock lock(mutex_);
  End(absl::OkStatus());
}

void OrderedPass::End(const absl::Status& status) {
  if (!std::exchange(ended_, true) || !absl::IsCancelled(status)) error_.Update(status);
  pieces_.clear();
  if (!draining_) pass_ = nullptr;
  advanced_.notify_all();
}

}  // namespace weightlift
