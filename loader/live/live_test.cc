#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>

#include "base/testing.h"
#include "loader/live/live_storage.h"

namespace weightlift {
namespace {

// Host memory that can be reached only through Read, as a GPU's.
class RemoteMemory final : public Device {
 public:
  explicit RemoteMemory(const std::string& memory) : memory_(memory) {}

  const DeviceInfo& info() const override { return info_; }
  absl::StatusOr<std::vector<MemoryPool>> Pools() override { return absl::UnimplementedError(""); }
  absl::StatusOr<std::unique_ptr<Region>> Allocate(std::span<const uint64_t>, Sharing,
                                                   Fallbacks&) override {
    return absl::UnimplementedError("");
  }
  absl::StatusOr<std::unique_ptr<Region>> Import(std::span<const uint64_t>, Access,
                                                 NextDescriptor) override {
    return absl::UnimplementedError("");
  }
  std::unique_ptr<Pin> PinSource(std::span<std::byte>, Fallbacks&) override { return nullptr; }
  absl::StatusOr<std::unique_ptr<CopyQueue>> NewQueue() override {
    return absl::UnimplementedError("");
  }

  absl::Status Read(Address from, std::span<std::byte> into) override {
    if (from + into.size() > memory_.size()) return absl::OutOfRangeError("beyond the memory");
    std::memcpy(into.data(), &memory_[from], into.size());
    return absl::OkStatus();
  }

 private:
  const std::string& memory_;
  DeviceInfo info_;
};

std::string ByElements(const std::string& memory, const LiveView& view) {
  std::string bytes;
  for (uint64_t element = 0; element < ElementCount(view.shape); ++element) {
    uint64_t at = 0;
    uint64_t rest = element;
    for (size_t dim = view.shape.size(); dim-- > 0; rest /= view.shape[dim])
      at += rest % view.shape[dim] * view.strides[dim];
    bytes += memory.substr(at * view.element_bytes, view.element_bytes);
  }
  return bytes;
}

TEST(LiveViewTest, ReadsAnyRangeOfAnyStridesOnHostAndDevice) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a test repeats.
  const std::string memory = RandomBytes(12 << 20, 1);
  RemoteMemory device(memory);
  for (int round = 0; round < 300; ++round) {
    LiveView view{.element_bytes = uint64_t{1} << (random() % 4)};
    for (size_t dims = random() % 5; dims > 0; --dims) view.shape.push_back(1 + random() % 6);
    view.strides.resize(view.shape.size());
    std::vector<size_t> order(view.shape.size());
    std::iota(order.rbegin(), order.rend(), 0);
    if (round % 2 == 0) std::ranges::shuffle(order, random);
    uint64_t step = 1;
    for (const size_t dim : order) {
      if (dim == order.back() && round % 3 == 0) step += 200'000;
      view.strides[dim] = random() % 10 == 0 ? 0 : step;
      step *= view.shape[dim] + random() % 2;
    }
    const std::string expected = ByElements(memory, view);
    const uint64_t offset = round % 5 == 0 ? 0 : random() % expected.size();
    const uint64_t count =
        expected.size() - offset - (round % 5 == 0 ? 0 : random() % (expected.size() - offset));
    for (const bool on_host : {true, false}) {
      view.device = on_host ? nullptr : &device;
      view.address = on_host ? reinterpret_cast<Address>(memory.data()) : 0;
      std::string found(count, '\0');
      WL_ASSERT_OK(view.Read(offset, std::as_writable_bytes(std::span(found))));
      ASSERT_TRUE(found == expected.substr(offset, count)) << round;
    }
  }
}

TEST(LiveStorageTest, ASnapshotOutlastsChangesAndDropsWhatIsNotAskedFor) {
  std::string memory = "abcdef";
  const auto address = reinterpret_cast<Address>(memory.data());
  LiveStorage storage(0);
  storage.Add({.address = address, .shape = {2}, .strides = {1}});
  const uint64_t offset = storage.Add({.address = address, .shape = {3, 2}, .strides = {1, 3}});
  WL_ASSERT_OK(storage.Snapshot(std::array{offset}));
  memory = "uvwxyz";
  std::string found(offset + 7, '?');
  WL_ASSERT_OK(storage.Read(0, std::as_writable_bytes(std::span(found))));
  EXPECT_EQ(found, std::string(offset, '\0') + "adbecf" + '\0');
}

}  // namespace
}  // namespace weightlift
