// The worker's end of the socket, for testing the client against responses that no real worker
// gives.
#pragma once

#include <sys/socket.h>

#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "absl/log/check.h"
#include "base/units.h"
#include "base/unix_socket.h"
#include "loader/device/device_spec.h"
#include "weightlift/v1/attach.pb.h"

namespace weightlift {

// A fake worker that holds one model on the last of `devices`, in two buffers. Its shard "w" is
// rows 2 and 3 of a 4 x 3 tensor of bytes, reads "abcdef", and straddles the buffers. Its shard
// "empty" is empty.
class ScriptedWorker {
 public:
  static constexpr uint64_t kBuffer = 2 * kMiB;

  ScriptedWorker(const std::string& path, std::string_view devices)
      : infos_(ListDevices(ParseDeviceSpec(devices).value()).value()),
        device_(OpenDevice(infos_.back()).value()),
        listener_(BindSocket(path).value()) {
    Fallbacks fallbacks;
    region_ = device_->Allocate(std::vector(2, kBuffer), Sharing::kShareable, fallbacks).value();
    const auto* from = reinterpret_cast<const std::byte*>("abcdef");
    CHECK_OK(device_->NewQueue().value()->Put(
        {.from = from, .to = region_->address() + kBuffer - 3, .row_bytes = 6}));
    CHECK_EQ(listen(listener_.get(), 8), 0);
  }

  // Answers the next connection. Returns whether it granted the request.
  bool ServeOne() {
    lease = Descriptor(accept(listener_.get(), nullptr, nullptr));
    CHECK(request.ParseFromString(ReceiveMessage(lease.get(), kKiB).value()));
    v1::AttachResponse response = Respond();
    const bool granted = !response.has_error();
    if (granted && edit) edit(response);
    CHECK_OK(SendMessage(lease.get(), response.SerializeAsString()));
    if (!granted) return false;
    const Access access = request.mode() == v1::AttachRequest::OWN ? Access::kWrite : Access::kRead;
    const std::vector<SharedBuffer> buffers = region_->Export(access).value();
    for (size_t i = 0; i < buffers_to_send; ++i) {
      // The client hangs up on a response that it refuses.
      SendDescriptor(lease.get(), buffers[i].fd.get()).IgnoreError();
    }
    if (buffers_to_send < buffers.size()) lease = Descriptor();
    return true;
  }

  // Answers `count` connections in the background.
  std::jthread Serve(int count) {
    return std::jthread([this, count] {
      for (int i = 0; i < count; ++i) ServeOne();
    });
  }

  std::function<void(v1::AttachResponse&)> edit;
  size_t buffers_to_send = 2;
  // The request and the socket of the last connection.
  v1::AttachRequest request;
  Descriptor lease;

 private:
  v1::AttachResponse Respond() const {
    v1::AttachResponse response;
    for (const DeviceInfo& info : infos_) {
      if (!info.uuid.empty()) response.add_worker_uuids(info.uuid);
    }
    const bool found = infos_.back().uuid.empty()
                           ? !request.has_uuid() && request.local_device() == infos_.size() - 1
                           : request.uuid() == infos_.back().uuid;
    if (!found) {
      response.mutable_error()->set_code(static_cast<int>(absl::StatusCode::kNotFound));
      response.mutable_error()->set_message("no such device");
      return response;
    }
    response.set_version(request.version() == 0 ? 9 : request.version());
    response.set_local_device(infos_.size() - 1);
    response.set_global_device(5);
    response.set_mesh("fsdp=8");
    response.mutable_buffers()->Resize(2, kBuffer);
    AddShard(response, "w", 2, kBuffer - 3);
    AddShard(response, "empty", 0, 0);
    return response;
  }

  static void AddShard(v1::AttachResponse& response, const char* name, uint64_t rows,
                       uint64_t offset) {
    const auto set = [](auto* field, uint64_t first, uint64_t second) {
      field->Add(first);
      field->Add(second);
    };
    v1::AttachResponse::Shard& shard = *response.add_shards();
    shard.set_name(name);
    shard.set_form(response.forms_size());
    shard.set_offset(offset);
    v1::AttachResponse::Form& form = *response.add_forms();
    form.set_dtype("U8");
    form.set_bytes(rows * 3);
    set(form.mutable_shape(), rows, 3);
    set(form.mutable_global_shape(), 4, 3);
    set(form.mutable_global_offsets(), 4 - rows, 0);
    if (rows == 0) return;
    v1::AttachResponse::Box& box = *form.add_boxes();
    set(box.mutable_shape(), rows, 3);
    set(box.mutable_global_offsets(), 4 - rows, 0);
    set(box.mutable_local_offsets(), 0, 0);
  }

  std::vector<DeviceInfo> infos_;
  std::unique_ptr<Device> device_;
  Descriptor listener_;
  std::unique_ptr<Region> region_;
};

}  // namespace weightlift
