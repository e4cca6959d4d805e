// What every Device must do to share its memory. Part of the conformance suite.
#include <fcntl.h>

#include <numeric>
#include <optional>

#include "base/units.h"
#include "loader/device/device_spec.h"
#include "loader/device/stand_in/testing.h"

namespace weightlift {
namespace {

using absl::StatusCode;
using Shared = std::vector<SharedBuffer>;
using Words = std::vector<uint64_t>;

constexpr uint64_t kBuffer = 2 * kMiB;
constexpr uint64_t kRegion = 4 * kBuffer;

Words Counting(uint64_t from) {
  Words words(kRegion / sizeof(uint64_t));
  std::iota(words.begin(), words.end(), from);
  return words;
}

auto OpenDescriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

// A shareable region of three buffers holds Counting(0). `importer` is the same device, opened
// again.
class SharingTest : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    if (StandIn::IsLoaded()) stand_in.emplace();
    WL_ASSERT_OK_AND_ASSIGN(const auto infos, ListDevices(ParseDeviceSpec(GetParam()).value()));
    WL_ASSERT_OK_AND_ASSIGN(exporter, OpenDevice(infos.back()));
    WL_ASSERT_OK_AND_ASSIGN(importer, OpenDevice(infos.back()));
    WL_ASSERT_OK_AND_ASSIGN(region, exporter->Allocate(sizes, Sharing::kShareable, fallbacks));
    WL_ASSERT_OK(Fill(*region, Counting(0)));
  }

  void TearDown() override {
    region.reset();
    exporter.reset();
    importer.reset();
    if (stand_in) {
      EXPECT_THAT(stand_in->Finish().problems, testing::IsEmpty());
    }
  }

  absl::Status Fill(const Region& target, const Words& words) const {
    WL_ASSIGN_OR_RETURN(const auto queue, importer->NewQueue());
    const auto* from = reinterpret_cast<const std::byte*>(words.data());
    WL_RETURN_IF_ERROR(queue->Put({.from = from, .to = target.address(), .row_bytes = kRegion}));
    WL_ASSIGN_OR_RETURN(const CopyQueue::Ticket ticket, queue->Mark());
    return queue->Wait(ticket);
  }

  bool Holds(const Region& source, const Words& expected) const {
    Words words(expected.size());
    WL_EXPECT_OK(importer->Read(source.address(), std::as_writable_bytes(std::span(words))));
    return words == expected;
  }

  // Runs out of descriptors after the first `available`.
  absl::StatusOr<std::unique_ptr<Region>> Import(Shared shared, Access access,
                                                 size_t available = 3) const {
    Words exported;
    for (const SharedBuffer& buffer : shared) exported.push_back(buffer.bytes);
    size_t taken = 0;
    return importer->Import(exported, access, [&]() -> absl::StatusOr<Descriptor> {
      if (taken == available) return absl::UnavailableError("cut off");
      return std::move(shared.at(taken++).fd);
    });
  }

  absl::StatusOr<std::unique_ptr<Region>> Share(Access access) const {
    WL_ASSIGN_OR_RETURN(Shared shared, region->Export(access));
    return Import(std::move(shared), access);
  }

  const Words sizes = {kBuffer, 2 * kBuffer, kBuffer};
  std::optional<StandIn> stand_in;
  Fallbacks fallbacks;
  std::unique_ptr<Device> exporter;
  std::unique_ptr<Device> importer;
  std::unique_ptr<Region> region;
};

TEST_P(SharingTest, ReadersSeeAllBuffersSideBySide) {
  WL_ASSERT_OK_AND_ASSIGN(const auto first, Share(Access::kRead));
  WL_ASSERT_OK_AND_ASSIGN(const auto second, Share(Access::kRead));
  EXPECT_NE(first->address(), second->address());
  EXPECT_EQ(first->address() % kHugePageBytes, 0U);
  EXPECT_TRUE(Holds(*first, Counting(0)));
  EXPECT_TRUE(Holds(*second, Counting(0)));
  EXPECT_TRUE(Holds(*region, Counting(0)));
}

TEST_P(SharingTest, AnOwnerWritesToTheSameMemory) {
  WL_ASSERT_OK_AND_ASSIGN(const auto owned, Share(Access::kWrite));
  WL_ASSERT_OK(Fill(*owned, Counting(7)));
  EXPECT_TRUE(Holds(*region, Counting(7)));
}

TEST_P(SharingTest, MappingsAndDescriptorsOutlastTheExporter) {
  WL_ASSERT_OK_AND_ASSIGN(auto mapped, Share(Access::kRead));
  WL_ASSERT_OK_AND_ASSIGN(Shared shared, region->Export(Access::kRead));
  region.reset();
  // Would take the same memory, had it been freed.
  WL_ASSERT_OK_AND_ASSIGN(region, exporter->Allocate(sizes, Sharing::kShareable, fallbacks));
  WL_ASSERT_OK(Fill(*region, Counting(7)));
  EXPECT_TRUE(Holds(*mapped, Counting(0)));
  mapped.reset();
  WL_ASSERT_OK_AND_ASSIGN(mapped, Import(std::move(shared), Access::kRead));
  EXPECT_TRUE(Holds(*mapped, Counting(0)));
}

TEST_P(SharingTest, DescriptorsCloseOnExecAndNoneLeaks) {
  const auto cycle = [&] {
    WL_ASSERT_OK_AND_ASSIGN(region, exporter->Allocate(sizes, Sharing::kShareable, fallbacks));
    WL_ASSERT_OK_AND_ASSIGN(Shared shared, region->Export(Access::kRead));
    for (const SharedBuffer& buffer : shared)
      EXPECT_EQ(fcntl(buffer.fd.get(), F_GETFD), FD_CLOEXEC);
    EXPECT_THAT(Import(std::move(shared), Access::kRead, 2),
                IsError(StatusCode::kUnavailable, importer->info().name + ": cut off"));
    WL_EXPECT_OK(Share(Access::kRead));
  };
  // A driver may open files of its own on first use.
  cycle();
  const auto before = OpenDescriptors();
  cycle();
  EXPECT_EQ(OpenDescriptors(), before);
}

TEST_P(SharingTest, OnlyAShareableRegionIsExported) {
  WL_ASSERT_OK_AND_ASSIGN(const auto own, exporter->Allocate(sizes, Sharing::kPrivate, fallbacks));
  WL_ASSERT_OK_AND_ASSIGN(const auto imported, Share(Access::kRead));
  EXPECT_THAT(own->Export(Access::kRead), IsError(StatusCode::kFailedPrecondition, "shared"));
  EXPECT_THAT(imported->Export(Access::kRead), IsError(StatusCode::kFailedPrecondition, "shared"));
}

TEST_P(SharingTest, RefusesWhatCannotFit) {
  const uint64_t too_much = exporter->info().kind == DeviceKind::kCpu ? kGiB * kGiB : 1024 * kGiB;
  EXPECT_THAT(exporter->Allocate(Words{kBuffer, too_much}, Sharing::kShareable, fallbacks),
              IsError(StatusCode::kResourceExhausted, exporter->info().name));
}

INSTANTIATE_TEST_SUITE_P(All, SharingTest, testing::Values("cpu", "cuda"),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace weightlift
