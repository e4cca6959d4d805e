#include "transport/tcp/tcp_wire.h"

#include <algorithm>

#include "base/status.h"

namespace weightlift {
namespace {

constexpr absl::Duration kPingInterval = absl::Seconds(2);

}  // namespace

void FrameStream::Post(const TcpFrame& frame, Fragments payload) {
  Unwritten& last = queue_.emplace_back(frame, std::vector(payload.rbegin(), payload.rend()));
  last.parts.push_back(std::as_bytes(std::span(&last.frame, 1)));
}

absl::Status FrameStream::Flush() {
  if (queue_.empty() && SteadyNow() >= said_ + kPingInterval) Post({.kind = TcpFrame::kPing});
  if (queue_.empty()) return absl::OkStatus();
  auto& [frame, parts] = queue_.front();
  const bool is_message = frame.kind == TcpFrame::kMessage;
  if (is_message) stream_.Cork(true);
  while (!parts.empty()) {
    WL_ASSIGN_OR_RETURN(const size_t bytes, stream_.Write(parts.back()));
    if (bytes == 0) return absl::OkStatus();
    parts.back() = parts.back().subspan(bytes);
    if (parts.back().empty()) parts.pop_back();
  }
  if (is_message) stream_.Cork(false);
  messages_written_ += is_message ? 1 : 0;
  queue_.pop_front();
  said_ = SteadyNow();
  return absl::OkStatus();
}

absl::Status FrameStream::Read(std::span<std::byte>& missing) {
  const size_t before = missing.size();
  for (size_t bytes = 1; bytes > 0 && !missing.empty(); missing = missing.subspan(bytes)) {
    WL_ASSIGN_OR_RETURN(bytes, stream_.Read(missing));
  }
  if (missing.size() < before) heard_ = SteadyNow();
  return absl::OkStatus();
}

absl::StatusOr<std::optional<TcpFrame>> FrameStream::ReadFrame() {
  auto missing = std::as_writable_bytes(std::span(&incoming_, 1)).subspan(incoming_bytes_);
  WL_RETURN_IF_ERROR(Read(missing));
  incoming_bytes_ = (sizeof(incoming_) - missing.size()) % sizeof(incoming_);
  return missing.empty() ? std::optional(incoming_) : std::nullopt;
}

absl::Status FrameStream::Wait(bool reading) {
  if (!reading) heard_ = SteadyNow();
  const absl::Time deadline = heard_ + kPeerTimeout;
  if (SteadyNow() >= deadline) return absl::UnavailableError("the peer has gone silent");
  return stream_.Wait((reading ? POLLIN : 0) | (queue_.empty() ? 0 : POLLOUT),
                      queue_.empty() ? std::min(deadline, said_ + kPingInterval) : deadline);
}

}  // namespace weightlift
