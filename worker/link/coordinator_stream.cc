#include "worker/link/coordinator_stream.h"

#include <atomic>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>

#include "base/status.h"
#include "transport/grpc/connection.h"
#include "transport/grpc/frames.h"
#include "weightlift/internal/fleet.grpc.pb.h"

namespace weightlift {
namespace {

// A CoordinatorStream with a thread of its own that receives, since gRPC's reads block.
class GrpcCoordinatorStream final : public CoordinatorStream {
 public:
  GrpcCoordinatorStream(const Endpoint& coordinator, const std::shared_ptr<grpc::Channel>& channel,
                        const Waker& waker, const std::stop_token& stop)
      : call_(NewCall(coordinator)),
        on_stop_(stop, [this] { call_->TryCancel(); }),
        stub_(channel),
        stream_(stub_.Join(call_.get())),
        reader_([this, &waker] { Read(waker); }) {}

  ~GrpcCoordinatorStream() override { call_->TryCancel(); }

  void Send(const internal::WorkerMessage& message) override { WriteFramed(*stream_, message); }

  bool Receive(Commands& commands) override {
    const std::scoped_lock lock(mutex_);
    commands = std::exchange(received_, {});
    return open_;
  }

  absl::Status Close() override {
    if (open_) call_->TryCancel();
    reader_.join();
    stream_->WritesDone();
    return FromGrpc(stream_->Finish());
  }

 private:
  void Read(const Waker& waker) {
    for (; open_; waker.Wake()) {
      auto command = std::make_shared<internal::Command>();
      const bool read = ReadFramed(*stream_, *command);
      const std::scoped_lock lock(mutex_);
      open_ = read;
      if (read) received_.push_back(std::move(command));
    }
  }

  const std::unique_ptr<grpc::ClientContext> call_;
  const std::stop_callback<std::function<void()>> on_stop_;
  internal::Fleet::Stub stub_;
  const std::unique_ptr<grpc::ClientReaderWriter<internal::Frame, internal::Frame>> stream_;
  std::mutex mutex_;
  Commands received_;
  std::atomic<bool> open_ = true;
  std::jthread reader_;  // Last: it uses all of the above.
};

}  // namespace

absl::StatusOr<std::unique_ptr<CoordinatorStream>> CoordinatorStream::Open(
    const Endpoint& coordinator, const Waker& waker, const std::stop_token& stop) {
  WL_ASSIGN_OR_RETURN(const std::shared_ptr<grpc::Channel> channel, Dial(coordinator, stop));
  return std::make_unique<GrpcCoordinatorStream>(coordinator, channel, waker, stop);
}

}  // namespace weightlift
