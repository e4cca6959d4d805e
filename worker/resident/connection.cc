#include "worker/resident/connection.h"

#include <sys/socket.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/no_thread.h"
#include "base/status.h"
#include "base/text.h"
#include "base/units.h"
#include "base/unix_socket.h"
#include "loader/plan/spec.h"
#include "worker/resident/catalog.h"

namespace weightlift {
namespace {

constexpr size_t kLengthBytes = 4;
constexpr size_t kMaxRequestBytes = 64 * kKiB;

// The size of the message that `start` begins, with its length prefix, as far as is known yet.
size_t FrameBytes(const std::string& start) {
  size_t bytes = 0;
  for (size_t i = 0; i < kLengthBytes && start.size() >= kLengthBytes; ++i) {
    bytes |= size_t{static_cast<unsigned char>(start[i])} << (8 * i);
  }
  return kLengthBytes + bytes;
}

Peer PeerOf(int socket) {
  // Only a full close hangs up. A program that merely stops writing keeps its lease.
  Peer peer{.who = "an unknown program", .has_hung_up = [socket] {
              pollfd state{.fd = socket};
              return poll(&state, 1, 0) > 0;
            }};
  ucred who{};
  socklen_t size = sizeof(who);
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &who, &size) != 0) return peer;
  peer.who = who.pid > 0 ? absl::StrCat("process ", who.pid, " of user ", who.uid)
                         : absl::StrCat("a process of user ", who.uid, " in another container");
  return peer;
}

v1::AttachResponse ResponseOf(const Catalog& catalog) {
  v1::AttachResponse response;
  response.mutable_worker_uuids()->Assign(catalog.uuids().begin(), catalog.uuids().end());
  return response;
}

absl::Status SendGrant(int socket, const Catalog& catalog, const Grant& grant) {
  v1::AttachResponse response = ResponseOf(catalog);
  response.set_version(grant.version);
  response.set_weights_id(grant.weights_id);
  for (const SharedBuffer& buffer : grant.buffers) response.add_buffers(buffer.bytes);
  // Serialized messages that are put end to end read as one. The description may be large, so
  // programs that do not read must not hold a copy each.
  WL_RETURN_IF_ERROR(SendMessage(socket, response.SerializeAsString(), *grant.description));
  for (const SharedBuffer& buffer : grant.buffers) {
    WL_RETURN_IF_ERROR(SendDescriptor(socket, buffer.fd.get()));
  }
  return absl::OkStatus();
}

}  // namespace

Connection::Connection(Descriptor socket, const Catalog& catalog, absl::Duration timeout,
                       const Waker& answered)
    : socket_(std::move(socket)),
      catalog_(catalog),
      answered_(answered),
      deadline_(SteadyNow() + timeout) {
  SetSocketTimeout(socket_.get(), timeout).IgnoreError();
}

Connection::~Connection() {
  // Frees a thread that is sending to a program that does not read.
  if (thread_.joinable()) shutdown(socket_.get(), SHUT_RDWR);
}

pollfd Connection::interest() const {
  if (phase_ == Phase::kReading) return {.fd = socket_.get(), .events = POLLIN};
  return {.fd = phase_ == Phase::kLeased ? socket_.get() : -1};
}

bool Connection::Advance(int16_t events, absl::Time now) {
  if (phase_ == Phase::kLeased) return events == 0;
  if (phase_ == Phase::kAnswering) {
    if (!done_) return true;
    thread_.join();
    request_ = {};
    phase_ = Phase::kLeased;
    return lease_.held();
  }
  absl::Status status = events != 0 ? Read() : absl::OkStatus();
  if (awaits_request() && now >= deadline_) {
    status.Update(absl::DeadlineExceededError("the request did not arrive in time"));
  }
  if (!status.ok()) Refuse(status);
  return status.ok();
}

absl::Status Connection::Read() {
  for (size_t have = request_.size(); have < FrameBytes(request_); have = request_.size()) {
    const size_t wanted = FrameBytes(request_);
    if (wanted > kLengthBytes + kMaxRequestBytes) {
      return absl::InvalidArgumentError(
          absl::StrCat("a request of ", FormatBytes(wanted - kLengthBytes),
                       " is over the limit of ", FormatBytes(kMaxRequestBytes)));
    }
    request_.resize(wanted);
    const ssize_t got = recv(socket_.get(), &request_[have], wanted - have, MSG_DONTWAIT);
    const bool later = got < 0 && (errno == EAGAIN || errno == EINTR);
    request_.resize(have + std::max<ssize_t>(got, 0));
    if (later) return absl::OkStatus();
    if (got <= 0) return absl::InvalidArgumentError("the request was cut short");
  }
  return StartAnswer();
}

absl::Status Connection::StartAnswer() {
  try {
    thread_ = std::jthread([this](const std::stop_token& stop) {
      Answer(stop);
      done_ = true;
      answered_.Wake();
    });
  } catch (const std::system_error& error) {
    return Annotate(NoThread(error), "the worker");
  }
  phase_ = Phase::kAnswering;
  return absl::OkStatus();
}

void Connection::Answer(const std::stop_token& stop) {
  v1::AttachRequest request;
  if (!request.ParseFromString(std::string_view(request_).substr(kLengthBytes))) {
    return Refuse(absl::InvalidArgumentError("the request is not an AttachRequest"));
  }
  absl::StatusOr<Grant> grant = catalog_.Attach(request, PeerOf(socket_.get()), stop);
  if (!grant.ok()) return Refuse(grant.status());
  if (SendGrant(socket_.get(), catalog_, *grant).ok()) lease_ = std::move(grant->lease);
}

void Connection::Refuse(const absl::Status& error) const {
  v1::AttachResponse response = ResponseOf(catalog_);
  *response.mutable_error() = ToError(error);
  // It fits in the socket's empty buffer, and a program that has gone needs no answer.
  SendMessage(socket_.get(), response.SerializeAsString()).IgnoreError();
}

}  // namespace weightlift
