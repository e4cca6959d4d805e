#include "loader/pipeline/pipeline.h"

#include <bit>
#include <cstring>
#include <map>
#include <mutex>
#include <random>

#include "absl/strings/str_cat.h"
#include "base/testing.h"
#include "loader/device/device_spec.h"
#include "loader/layout/apply.h"
#include "loader/layout/rules.h"
#include "loader/layout/testing.h"

namespace weightlift {
namespace {

// A file in memory that takes routes at random, insists on the rules of direct I/O, and notes what
// is read.
class StrictFile final : public File {
 public:
  StrictFile(uint64_t size, std::optional<Route> route)
      : contents(RandomBytes(size, /*seed=*/size)), route_(route) {}

  const std::string& path() const override { return name_; }
  uint64_t size() const override { return contents.size(); }
  const std::string& identity() const override { return name_; }
  absl::Status CheckUnchanged() const override { return unchanged; }

  Route RouteFor(uint64_t offset, uint64_t bytes, Fallbacks& /*fallbacks*/) const override {
    return route_.value_or(static_cast<Route>((offset / kPageBytes + bytes) % 3));
  }

  absl::Status Read(uint64_t offset, Scatter into) const override {
    const std::scoped_lock lock(mutex_);
    for (const std::span<std::byte> span : into) {
      const uint64_t bytes = std::min(span.size(), size() - offset);
      if (offset <= bad_byte && bad_byte < offset + bytes) return absl::DataLossError("bad sector");
      std::memset(span.data(), 0xdd, span.size());
      std::memcpy(span.data(), &contents[offset], bytes);
      if (bytes > 0) reads.emplace(offset, bytes);
      bytes_read += bytes;
      offset += bytes;
    }
    return absl::OkStatus();
  }

  std::string contents;
  mutable std::multimap<uint64_t, uint64_t> reads;  // From offset to size.
  mutable uint64_t bytes_read = 0;
  uint64_t bad_byte = UINT64_MAX;
  absl::Status unchanged;

 private:
  std::string name_ = "strict";
  std::optional<Route> route_;
  mutable std::mutex mutex_;
};

// A queue that does each read only when it is waited for, the latest first.
class LazyQueue final : public ReadQueue {
 public:
  absl::Status Submit(int tag, const File& file, Route route, uint64_t offset,
                      Scatter into) override {
    EXPECT_LE(into.size(), kMaxScatter);
    for (const std::span<std::byte> span : into) {
      const uint64_t bits = offset | span.size() | std::bit_cast<uint64_t>(span.data());
      EXPECT_TRUE(route != Route::kDirect || bits % kPageBytes == 0);
    }
    pending_.emplace_back(tag, [&file, offset, into] { return file.Read(offset, into); });
    return absl::OkStatus();
  }

  absl::StatusOr<int> Wait() override {
    const auto [tag, read] = pending_.back();
    pending_.pop_back();
    WL_RETURN_IF_ERROR(read());
    return tag;
  }

 private:
  std::vector<std::pair<int, std::function<absl::Status()>>> pending_;
};

class LazyStorage final : public Storage {
 public:
  absl::StatusOr<EntryKind> Stat(const std::string& /*path*/) override { return Unused(); }
  absl::StatusOr<std::vector<std::string>> List(const std::string& /*folder*/) override {
    return Unused();
  }
  absl::StatusOr<std::unique_ptr<File>> Open(const std::string& /*path*/) override {
    return Unused();
  }
  std::unique_ptr<ReadQueue> NewQueue(int /*depth*/, Fallbacks& /*fallbacks*/) override {
    return std::make_unique<LazyQueue>();
  }

 private:
  static absl::Status Unused() { return absl::InternalError("a pipeline opens nothing"); }
};

struct Case {
  std::vector<TensorSpec> tensors;
  std::string splits;
  uint64_t header_bytes = 1000;
  std::optional<Route> route;
  PlanOptions options;
};

// A load onto one host of a mesh a=2,b=2 that has two hosts.
class Load {
 public:
  Load(const Case& spec, uint32_t host)
      : plan_(PlanOf(spec)), host_(HostPlan::Create(plan_, host).value()) {
    auto strict = std::make_unique<StrictFile>(plan_.manifest().files()[0].size, spec.route);
    file = strict.get();
    files_.push_back(std::move(strict));
    for (const DeviceInfo& info : infos_) {
      owned_.push_back(OpenDevice(info).value());
      devices_.push_back(owned_.back().get());
    }
    weights_.emplace(
        Weights::Allocate(host_, devices_, Sharing::kPrivate, fallbacks_, progress_, {}).value());
  }

  absl::StatusOr<PassCounts> Run(const std::stop_token& stop = {}) {
    return RunPipeline({storage_, files_, weights_.value(), progress_, fallbacks_, stop});
  }

  void ExpectExact() {
    for (uint64_t end = 0; const auto& [offset, bytes] : file->reads) {
      EXPECT_GE(offset, end) << "read twice";
      end = offset + bytes;
    }
    EXPECT_EQ(progress_.bytes, host_.storage_bytes());
    for (uint32_t target = 0; target < plan_.sharding().targets.size(); ++target) {
      for (uint32_t device = 0; device < 2; ++device) {
        std::string got(host_.ShardBytes(target, device), 0);
        if (got.empty()) continue;
        WL_ASSERT_OK(devices_[device]->Read(weights_.value().ShardAddress(target, device),
                                            std::as_writable_bytes(std::span(got))));
        ASSERT_TRUE(got == Slice(target, device)) << "target " << target << ", device " << device;
      }
    }
  }

  StrictFile* file;

 private:
  static Plan PlanOf(const Case& spec) {
    auto manifest = std::make_shared<const Manifest>(ManifestOf(spec.tensors, spec.header_bytes));
    const v1::Layout layout =
        ParseLayout(absl::StrCat(R"({"rules": [{"match": ".*", "split": [)", spec.splits, "]}]}"))
            .value();
    Sharding sharding = ApplyLayout(*manifest, layout, "a=2,b=2", 4).value();
    return Plan::Create(manifest, std::move(sharding), {{.devices = 2}, {.devices = 2}},
                        spec.options)
        .value();
  }

  // Row by row, for tensors of three dimensions.
  std::string Slice(uint32_t target, uint32_t device) const {
    const StoredTensor& tensor = plan_.TensorOf(target);
    const Shard shard = plan_.ShardSpecOf(target).ShardOn(host_.first_device() + device);
    const uint64_t width = DTypeBits(tensor.dtype) / 8;
    std::string slice(host_.ShardBytes(target, device), 0);
    for (const Fill& fill : shard.fills) {
      for (uint64_t row = 0; row < fill.extent[0] * fill.extent[1]; ++row) {
        const auto at = [&](const Dims& shape, const Dims& origin) {
          const uint64_t plane = origin[0] + row / fill.extent[1];
          return ((plane * shape[1] + origin[1] + row % fill.extent[1]) * shape[2] + origin[2]) *
                 width;
        };
        std::memcpy(&slice[at(shard.shape, fill.to)],
                    &file->contents[tensor.pieces[0].offset + at(tensor.shape, fill.from)],
                    fill.extent[2] * width);
      }
    }
    return slice;
  }

  Plan plan_;
  HostPlan host_;
  LazyStorage storage_;
  Fallbacks fallbacks_;
  Progress progress_;
  std::vector<std::unique_ptr<File>> files_;
  std::vector<DeviceInfo> infos_ = ListDevices({.count = 2}).value();
  std::vector<std::unique_ptr<Device>> owned_;
  std::vector<Device*> devices_;
  std::optional<Weights> weights_;
};

TEST(Pipeline, PutsEveryByteInPlaceReadingNoneTwice) {
  constexpr std::array kSplits = {
      "",
      R"({"dim": 0, "axes": ["a", "b"]})",
      R"({"dim": 1, "axes": ["b", "a"]})",
      R"({"dim": 2, "axes": ["b"]})",
      R"({"dim": 1, "axes": ["a"]}, {"dim": 2, "axes": ["b"]})",
      R"({"dim": 0, "axes": ["b"], "segments": [1, 2]}, {"dim": 2, "axes": ["a"]})",
  };
  std::mt19937 random(1);
  for (int round = 0; round < Rounds(60); ++round) {
    SCOPED_TRACE(round);
    Case spec{.splits = kSplits[round % kSplits.size()],
              .header_bytes = 8 + random() % 5000,
              .options = {.staging_bytes = kPageBytes << (random() % 14)}};
    for (uint64_t i = 0, count = 1 + random() % 4; i < count; ++i) {
      const uint64_t columns = random() % (random() % 2 == 0 ? 20 : 50000);
      spec.tensors.push_back({absl::StrCat(i),
                              {3, random() % 6, columns},
                              random() % 2 == 0 ? DType::kU8 : DType::kF32});
    }
    Load load(spec, random() % 2);
    WL_ASSERT_OK_AND_ASSIGN(const PassCounts counts, load.Run());
    load.ExpectExact();
    EXPECT_EQ(counts.reads.total(), load.file->bytes_read);
  }
}

TEST(Pipeline, ReadsLargeRunsInPlace) {
  for (const Route route : {Route::kCached, Route::kDirect}) {
    Load load({.tensors = {{"w", {4, 1, 300001}}, {"v", {4, 3, 100003}}},
               .splits = R"({"axes": ["a", "b"]})",
               .route = route},
              1);
    WL_ASSERT_OK_AND_ASSIGN(const PassCounts counts, load.Run());
    load.ExpectExact();
    EXPECT_GT(counts.in_place, counts.reads.total() * 97 / 100);
  }
}

TEST(Pipeline, NeverCallsAPartialLoadDone) {
  const Case spec{.tensors = {{"w", {4, 4, 20000}}}, .options = {.staging_bytes = 256 * kKiB}};
  for (uint64_t bad_byte = 1000; bad_byte < 1281000; bad_byte += 127999) {
    Load unreadable(spec, 0);
    unreadable.file->bad_byte = bad_byte;
    EXPECT_THAT(unreadable.Run(), IsError(absl::StatusCode::kDataLoss, "bad sector"));
  }

  Load rewritten(spec, 0);
  rewritten.file->unchanged = absl::DataLossError("changed");
  EXPECT_THAT(rewritten.Run(), IsError(absl::StatusCode::kDataLoss, "changed"));

  const std::stop_source stop;
  stop.request_stop();
  EXPECT_THAT(Load(spec, 0).Run(stop.get_token()), IsError(absl::StatusCode::kCancelled, ""));
}

}  // namespace
}  // namespace weightlift
