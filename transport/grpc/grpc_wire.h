// What the two ends of a gRPC link say to each other, on one stream.
//
// HTTP/2's windows are per connection, so they cannot both fill a long link and bound a receiver's
// memory over many senders. They are left wide open, and a sender asks for room instead: for all of
// its messages at once, without waiting in between. While the receiver has room to spare, each
// credit also carries an eager-send permit, the right to send one message unasked, so a busy link
// soon stops asking. Permits hold no slot, and an idle link that keeps some holds up nobody.
#pragma once

#include <grpc/impl/channel_arg_names.h>
#include <grpcpp/support/slice.h>

#include <array>
#include <bit>
#include <cstdint>
#include <utility>

#include "transport/transport.h"

namespace weightlift {

inline constexpr const char* kPushMethod = "/weightlift.internal.Peer/Push";
inline constexpr const char* kTokenHeader = "weightlift-token";
inline constexpr const char* kLoadHeader = "weightlift-load";

// The header of every gRPC message on a link, in either direction.
struct PushHeader {
  enum Kind : uint64_t {
    // From the sender. A payload follows the last two.
    kAsk,
    kGrantedPayload,
    kEagerPayload,
    // From the receiver.
    kGrant,
    kCredit,
    kCreditAndPermit,
  };

  grpc::Slice ToSlice() const { return {this, sizeof(*this)}; }

  Kind kind = kAsk;
  uint64_t id = 0;
  Label label{};
};
static_assert(std::endian::native == std::endian::little && sizeof(PushHeader) == 48);

inline constexpr int kPeerPingMs = 2'000;
inline constexpr int kPeerTimeoutMs = 8'000;

// The channel arguments of both ends.
inline constexpr auto kPushArguments = std::to_array<std::pair<const char*, int>>({
    {GRPC_ARG_KEEPALIVE_TIME_MS, kPeerPingMs},
    // Also TCP_USER_TIMEOUT, which ends a connection whose pings are stuck behind its payloads.
    {GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kPeerTimeoutMs},
    {"grpc.http2.ping_timeout_ms", kPeerTimeoutMs},
    {GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0},
    {GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, kPeerPingMs / 2},
    {GRPC_ARG_HTTP2_BDP_PROBE, 0},
    {GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, 256 << 20},
    {GRPC_ARG_HTTP2_MAX_FRAME_SIZE, (16 << 20) - 1},
    {GRPC_ARG_TCP_READ_CHUNK_SIZE, 256 << 10},
    {GRPC_ARG_ENABLE_CHANNELZ, 0},
});

}  // namespace weightlift
