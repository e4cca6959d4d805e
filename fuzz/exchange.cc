// Messages of an exchange, as a host's inbox takes them.

#include <cstring>
#include <deque>
#include <latch>
#include <random>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "fuzz/targets.h"
#include "loader/device/device_spec.h"
#include "loader/layout/rules.h"
#include "loader/layout/testing.h"
#include "loader/plan/chunks.h"
#include "loader/plan/spec.h"
#include "worker/exchange/inbox.h"
#include "worker/exchange/payload.h"

namespace weightlift {
namespace {

using Bytes = std::vector<std::byte>;

constexpr uint64_t kFuzzedLoad = 7;
constexpr uint32_t kFuzzedHost = 1;

// One message, as the input describes it.
struct Delivery {
  // Encoded as it is, with a valid checksum. The payload is that block's chunk, if there is one.
  ChunkHeader chunk_header{.load = kFuzzedLoad, .host = kFuzzedHost};
  // The sizes of the first fragments.
  std::array<uint16_t, 4> fragments{};
  // Bytes added to the payload before its checksum is computed.
  int8_t growth = 0;
  // Bits flipped afterwards, in one byte of the label and payload.
  uint8_t flips = 0;
  uint16_t flip_at = 0;
  std::array<uint8_t, 4> unused{};
};
static_assert(std::has_unique_object_representations_v<Delivery>);

// A Delivery's message. Each fragment is an allocation, so that ASan sees a read past its end.
class Message final : public Arrival {
 public:
  Message(const Delivery& delivery, Bytes bytes, std::latch& taken) : taken_(taken) {
    bytes.resize(std::max<int64_t>(0, std::ssize(bytes) + delivery.growth));
    const std::span<const std::byte> whole(bytes);
    label_ = EncodeChunkHeader(delivery.chunk_header, ChecksumOf({&whole, 1}));
    const size_t at = delivery.flip_at % (label_.size() + bytes.size());
    (at < label_.size() ? label_[at] : bytes[at - label_.size()]) ^= std::byte{delivery.flips};
    std::span<const std::byte> rest = whole;
    for (size_t i = 0; i <= delivery.fragments.size(); ++i) {
      const size_t size = i < delivery.fragments.size() ? delivery.fragments[i] : rest.size();
      const auto part = rest.first(std::min(size, rest.size()));
      fragments_.emplace_back(parts_.emplace_back(part.begin(), part.end()));
      rest = rest.subspan(part.size());
    }
  }
  ~Message() override { taken_.count_down(); }

  const Label& label() const override { return label_; }
  Fragments payload() const override { return fragments_; }
  bool is_shared() const override { return false; }
  std::span<std::byte> spare_room() const override { return {}; }

 private:
  std::latch& taken_;
  Label label_;
  std::deque<Bytes> parts_;
  std::vector<std::span<const std::byte>> fragments_;
};

// The second of three hosts with two devices each, in an exchange of blocks of a page or two.
class Receiver {
 public:
  Receiver(std::string_view splits, std::string_view dtype, uint64_t header_bytes,
           bool source_peers)
      : plan_(PlanOf(splits, dtype, header_bytes)),
        host_(HostPlan::Create(plan_, kFuzzedHost).value()),
        exchange_(plan_, source_peers ? std::optional(SourcePeers(header_bytes)) : std::nullopt) {
    Bytes file(plan_.manifest().files()[0].size + exchange_.staging().block_bytes);
    std::minstd_rand random(1);
    for (std::byte& byte : file) byte = static_cast<std::byte>(random() >> 8);
    for (uint32_t source_id = 0; source_id < exchange_.source_map().size(); ++source_id) {
      const Wants wants(exchange_, source_id, exchange_.DevicesOf(kFuzzedHost));
      for (uint64_t block = 0; block < exchange_.blocks(); ++block) {
        const std::vector<BlockCopy> block_copies = wants.In(block);
        if (block_copies.empty()) continue;
        chunks_[{source_id, block}] =
            Pack(block_copies, std::span(file).subspan(exchange_.RangeOf(block).begin));
      }
    }
    expected_ = Receive({}).first;
  }

  // Whatever came first, the shards are exact once every chunk has come, and each message that is
  // not an intact chunk for this host and load has been counted as corrupt.
  absl::Status Take(const std::vector<Delivery>& deliveries) const {
    const uint64_t bad = std::ranges::count_if(deliveries, [&](const Delivery& delivery) {
      const auto [load, block, source_id, host, branch] = delivery.chunk_header;
      return load != kFuzzedLoad || host != kFuzzedHost || !chunks_.contains({source_id, block}) ||
             delivery.growth != 0 || delivery.flips != 0;
    });
    const auto [shards, corrupt] = Receive(deliveries);
    CHECK_EQ(corrupt, bad);
    CHECK(shards == expected_);
    return absl::OkStatus();
  }

 private:
  static Plan PlanOf(std::string_view splits, std::string_view dtype, uint64_t header_bytes) {
    const auto manifest = std::make_shared<const Manifest>(
        ManifestOf({{"a", {30, 50}}, {"b", {7, 9, 41}, DType::kBF16}, {"c", {33, 5}, DType::kU8}},
                   header_bytes));
    v1::LoadSpec spec;
    spec.set_checkpoint("model");
    spec.set_mesh("a=3,b=2");
    spec.set_dtype(dtype);
    spec.set_allow_overflow(true);
    *spec.mutable_rules() =
        ParseLayout(absl::StrCat(R"({"rules":[{"match":".*","split":[)", splits, "]}]}")).value();
    return MakePlan(manifest, spec, std::vector<HostShape>(3, {.devices = 2}),
                    {.staging_bytes = 8 * kPageBytes, .callers_memory = true})
        .value();
  }

  static Resident SourcePeers(uint64_t header_bytes) {
    const Plan earlier = PlanOf(R"({"axes":["a"]})", "", header_bytes);
    return {earlier.sharding(), earlier.hosts(), {true, false, true}};
  }

  Bytes Pack(const std::vector<BlockCopy>& block_copies, std::span<const std::byte> block) const {
    const Chunk chunk = SplitIntoChunks(block_copies).front().chunk;
    const auto hull = block.subspan(chunk.hull().begin, chunk.hull().size());
    if (chunk.is_contiguous()) return {hull.begin(), hull.end()};
    Bytes packed(chunk.bytes());
    const auto queue = device_->NewQueue().value();
    for (const BlockCopy& block_copy : chunk.Packing()) {
      CHECK_OK(Payload({&block, 1})
                   .Put(block_copy.copy, 0, reinterpret_cast<Address>(packed.data()), *queue));
    }
    return packed;
  }

  // Delivers these and then all chunks. Returns the shards and the count of corrupt messages.
  std::pair<std::deque<Bytes>, uint64_t> Receive(std::vector<Delivery> deliveries) const {
    for (const auto& [key, chunk] : chunks_) {
      deliveries.push_back({.chunk_header = {kFuzzedLoad, key.second, key.first, kFuzzedHost}});
    }
    std::deque<Bytes> shards;
    const std::vector devices(host_.devices().size(), device_.get());
    Placement placement(devices.size(), plan_.sharding().targets.size());
    for (uint32_t device = 0; device < devices.size(); ++device) {
      for (uint32_t target = 0; target < plan_.sharding().targets.size(); ++target) {
        const Bytes& shard = shards.emplace_back(host_.ShardBytes(target, device));
        placement.Set(target, device, 0, reinterpret_cast<Address>(shard.data()));
      }
    }
    const Weights weights = Weights::Borrow(host_, devices, std::move(placement));
    Progress progress;
    Fallbacks fallbacks;
    Overflows overflows;
    std::latch taken(std::ssize(deliveries));
    internal::ExchangeState state;
    {
      Inbox inbox({exchange_, kFuzzedLoad, kFuzzedHost, progress, fallbacks, overflows, [] {},
                   [](const ChunkHeader&, const Weights&) {}});
      for (const Delivery& delivery : deliveries) {
        const auto chunk =
            chunks_.find({delivery.chunk_header.source_id, delivery.chunk_header.block});
        inbox.Add(std::make_unique<Message>(
            delivery, chunk == chunks_.end() ? Bytes() : chunk->second, taken));
      }
      CHECK_OK(inbox.Fill(weights, /*pinned=*/false, {}));
      taken.wait();
      inbox.Report(state);
    }
    return {std::move(shards), state.counts().corrupt_messages()};
  }

  const std::unique_ptr<Device> device_ = OpenDevice({.name = "cpu:0"}).value();
  const Plan plan_;
  const HostPlan host_;
  const ExchangePlan exchange_;
  std::map<std::pair<uint32_t, uint64_t>, Bytes> chunks_;  // By source id and block.
  std::deque<Bytes> expected_;
};

const std::array<Receiver, 5>& Receivers() {
  constexpr std::string_view kRows = R"({"axes":["a","b"]})";
  constexpr std::string_view kTiles = R"({"axes":["b"]},{"dim":-1,"axes":["a"]})";
  static const std::array<Receiver, 5> receivers = {{{kRows, "", 64, false},
                                                     {kTiles, "f16", 64, false},
                                                     {kTiles, "f32", 61, false},
                                                     {"", "bf16", 63, false},
                                                     {kTiles, "", 64, true}}};
  return receivers;
}

// The first byte picks the job, and the rest are deliveries.
absl::Status TakeExchange(std::string_view input) {
  if (input.size() % sizeof(Delivery) != 1) return absl::InvalidArgumentError("a partial delivery");
  std::vector<Delivery> deliveries(input.size() / sizeof(Delivery));
  std::ranges::copy(input.substr(1), reinterpret_cast<char*>(deliveries.data()));
  return Receivers()[static_cast<uint8_t>(input[0]) % Receivers().size()].Take(deliveries);
}

std::vector<std::string> ExchangeSeeds() {
  std::vector<Delivery> deliveries = {{.flips = 1, .flip_at = 9},
                                      {.growth = -1},
                                      {.fragments = {1, 0, 2, 301}},
                                      {.fragments = {1001, 3, 50}},
                                      {.fragments = {7}}};
  deliveries[3].chunk_header.block = 1;
  deliveries[4].chunk_header.source_id = 1;
  const std::string script(reinterpret_cast<const char*>(deliveries.data()),
                           deliveries.size() * sizeof(Delivery));
  std::vector<std::string> seeds;
  while (seeds.size() < Receivers().size()) {
    seeds.push_back(static_cast<char>(seeds.size()) + script);
  }
  return seeds;
}

}  // namespace

FuzzTarget ExchangeTarget() { return {"exchange", TakeExchange, ExchangeSeeds}; }

}  // namespace weightlift
