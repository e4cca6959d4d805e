#include "job/update/publisher.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "loader/checkpoint/manifest_wire.h"
#include "loader/save/merge.h"

namespace weightlift {
namespace {

// With its true type, for which F4 values are counted one by one.
StoredTensor AsPublished(const SavedTensor& tensor) {
  StoredTensor stored = tensor.AsSource();
  if (tensor.held != DType::kF4) return stored;
  stored.dtype = DType::kF4;
  stored.shape.back() *= 2;
  for (Piece& piece : stored.pieces) {
    piece.origin.back() *= 2;
    piece.shape.back() *= 2;
  }
  return stored;
}

}  // namespace

absl::Status Publisher::Listen(const Options& options) {
  WL_ASSIGN_OR_RETURN(server_,
                      MessageServer::Start(options.ip, options.tls, [this](MessageStream& stream) {
                        AnswerRequests(stream, [&](const internal::UpdateRequest& request) {
                          return Answer(request, stream);
                        });
                      }));
  address_ = server_->address();
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Publisher>> Publisher::Open(std::shared_ptr<GroupSession> session,
                                                           const Options& options,
                                                           const std::stop_token& stop) {
  std::unique_ptr<Publisher> self(new Publisher(std::move(session), options.keep));
  const absl::Status listening = self->Listen(options);
  const auto introduce = [&](Words ranks) {
    self->ranks_ = std::move(ranks);
    return Words(self->ranks_.size(), self->address_);
  };
  WL_ASSIGN_OR_RETURN(self->address_,
                      self->session_->Consult(
                          listening.ok() ? absl::StatusOr<std::string>(self->address_) : listening,
                          introduce, stop));
  return self;
}

absl::Status Publisher::Answer(const internal::UpdateRequest& request, MessageStream& stream) {
  if (request.has_pull()) return snapshots_.Serve(request.pull(), stream);
  if (request.has_await()) return directory_.Answer(request.await(), stream);
  return directory_.Answer(request.progress(), stream);
}

absl::StatusOr<Publisher::Words> Publisher::Plan(const Words& held, const std::string& config,
                                                 std::string& layout) const {
  std::vector<internal::HeldTensors> ranks(held.size());
  for (size_t rank = 0; rank < held.size(); ++rank) {
    if (!ranks[rank].ParseFromString(held[rank]))
      return absl::InternalError("a rank's message is malformed");
  }
  WL_ASSIGN_OR_RETURN(MergedTensors merged, MergeHeld(ranks, "", "", "publish"));
  std::vector<internal::SnapshotOrder> orders(held.size());
  std::vector<uint64_t> loads(held.size());
  std::vector<StoredTensor> tensors;
  for (SavedTensor& tensor : merged.tensors) {
    for (SavedTensor::Part& part : tensor.parts) {
      std::iter_swap(part.copies.begin(),
                     std::ranges::min_element(part.copies, {},
                                              [&](const auto& copy) { return loads[copy.rank]; }));
      const auto [rank, offset] = part.copies.front();
      const uint64_t bytes = ElementCount(part.shape) * tensor.element_bytes();
      loads[rank] += bytes;
      orders[rank].add_offsets(offset);
      orders[rank].add_sizes(bytes);
    }
    tensors.push_back(AsPublished(tensor));
  }
  WL_ASSIGN_OR_RETURN(const Manifest manifest,
                      Manifest::Create(std::move(merged.live_files), std::move(tensors)));
  internal::PublishedLayout published;
  published.set_manifest(EncodeManifest(manifest));
  published.set_config(config);
  published.mutable_ranks()->Assign(ranks_.begin(), ranks_.end());
  layout = published.SerializeAsString();
  const uint64_t layout_id = HashOfChunk(std::as_bytes(std::span(layout)));
  Words words;
  for (internal::SnapshotOrder& order : orders) {
    order.set_version(version_ + 1);
    order.set_layout(layout_id);
    words.push_back(order.SerializeAsString());
  }
  return words;
}

absl::StatusOr<uint64_t> Publisher::Publish(
    const absl::StatusOr<std::span<const LiveTensor>>& tensors, const std::string& config,
    const std::stop_token& stop) {
  if (is_out_of_step_)
    return absl::FailedPreconditionError(
        "an earlier publish was interrupted; make a new Publisher on all ranks");
  absl::StatusOr<uint64_t> version = TakeSteps(tensors, config, stop);
  // Its next word would be taken for the one that it owes, and mix two versions.
  is_out_of_step_ = !version.ok() && stop.stop_requested() && ranks_.size() != 1;
  if (is_out_of_step_) session_->Leave(stop);
  return version;
}

absl::StatusOr<uint64_t> Publisher::TakeSteps(
    const absl::StatusOr<std::span<const LiveTensor>>& tensors, const std::string& config,
    const std::stop_token& stop) {
  LiveStorage live(session_->rank());
  std::string layout;
  const auto plan = [&](const Words& held) { return Plan(held, config, layout); };
  WL_ASSIGN_OR_RETURN(
      const std::string told,
      session_->Consult(tensors.ok() ? DescribeHeld(*tensors, live) : tensors.status(), plan,
                        stop));
  internal::SnapshotOrder order;
  const absl::Status taken = order.ParseFromString(told)
                                 ? snapshots_.Take(live, order)
                                 : absl::InternalError("rank 0's order is malformed");
  const auto announce = [&](Words words) {
    directory_.Add(order.version(), order.layout(), std::move(layout), snapshots_.oldest());
    return words;
  };
  absl::Status agreed =
      session_->Consult(taken.ok() ? absl::StatusOr<std::string>("") : taken, announce, stop)
          .status();
  if (agreed.ok()) return version_ = order.version();
  snapshots_.Drop(order.version());
  return agreed;
}

}  // namespace weightlift
