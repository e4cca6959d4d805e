#include "loader/plan/read_assignments.h"

#include <algorithm>
#include <optional>
#include <ranges>
#include <utility>

#include "absl/log/check.h"
#include "loader/plan/chunks.h"
#include "loader/plan/wants.h"

namespace weightlift {
namespace {

using MayRead = absl::FunctionRef<bool(uint32_t host, uint32_t file)>;

bool IsWantedBy(const BlockCopy& block_copy, uint32_t host) {
  return std::ranges::binary_search(block_copy.want->hosts, host);
}

uint64_t BytesToRead(const Plan& plan, std::span<const BlockCopy> block_copies) {
  uint64_t bytes = 0;
  for (const Range& range : RangesToRead(block_copies, plan)) bytes += range.size();
  return bytes;
}

// The assignment of a reading host to each block that comes from storage, while it is worked out.
class ReadAssigner {
 public:
  ReadAssigner(const ExchangePlan& plan, MayRead may_read, std::vector<Traffic>& traffic)
      : plan_(plan),
        may_read_(may_read),
        wants_(plan, kStorageSource, plan.AllDevices(), Wants::Detail::kHosts),
        traffic_(traffic) {}

  std::vector<ReadAssignment> Divide() {
    uint64_t total = 0;
    for (uint64_t block = plan_.NextWithSource(0); block < plan_.blocks();
         block = plan_.NextWithSource(block + 1)) {
      const std::vector<BlockCopy> block_copies = wants_.In(block);
      if (block_copies.empty()) continue;
      choices_.push_back(
          {block, BytesToRead(plan_.plan(), block_copies), FreedomOf(block, block_copies)});
      total += choices_.back().bytes;
    }
    const uint64_t share = CeilDiv(total, std::max<uint64_t>(Readers(), 1));
    // Blocks with the fewest possible readers come first, so that the rest even out the shares.
    for (const Freedom freedom : {Freedom::kOneHost, Freedom::kSomeHosts, Freedom::kAnyHost}) {
      std::optional<uint32_t> current;
      for (Choice& choice : choices_) {
        if (choice.freedom != freedom) continue;
        const std::vector<BlockCopy> block_copies = wants_.In(choice.block);
        current = choice.host = Choose(choice, block_copies, current, share);
        traffic_[choice.host].storage_bytes += choice.bytes;
        Count(choice.host, block_copies);
      }
    }
    return AsReadAssignments();
  }

 private:
  // How many hosts both want a block and may read it. None counts as kAnyHost.
  enum class Freedom : uint8_t { kOneHost, kSomeHosts, kAnyHost };

  // A block, and the host that is chosen to read it.
  struct Choice {
    uint64_t block = 0;
    uint64_t bytes = 0;  // To read.
    Freedom freedom = Freedom::kAnyHost;
    uint32_t host = 0;
  };

  Freedom FreedomOf(uint64_t block, std::span<const BlockCopy> block_copies) const {
    const uint32_t file = plan_.FileOf(block);
    std::vector<bool> takes(traffic_.size());
    size_t takers = 0;
    for (const BlockCopy& block_copy : block_copies) {
      if (block_copy.want->hosts.size() == traffic_.size()) return Freedom::kAnyHost;
      for (const uint32_t host : block_copy.want->hosts) {
        if (takes[host] || !may_read_(host, file)) continue;
        takes[host] = true;
        ++takers;
      }
    }
    if (takers == 0 || takers == traffic_.size()) return Freedom::kAnyHost;
    return takers == 1 ? Freedom::kOneHost : Freedom::kSomeHosts;
  }

  std::vector<ReadAssignment> AsReadAssignments() const {
    std::vector<ReadAssignment> read_assignments(traffic_.size());
    std::optional<uint32_t> previous;
    for (const auto& [block, bytes, freedom, host] : choices_) {
      std::vector<Range>& runs = read_assignments[host].runs;
      const bool goes_on = std::exchange(previous, host) == host &&
                           runs.back().end >= plan_.BlocksOf(plan_.FileOf(block)).begin;
      if (!goes_on) runs.push_back({.begin = block});
      runs.back().end = block + 1;
      read_assignments[host].sender = host;
    }
    std::erase_if(read_assignments, [](const ReadAssignment& read_assignment) {
      return read_assignment.runs.empty();
    });
    return read_assignments;
  }

  uint64_t Readers() const {
    const auto files = std::views::iota(size_t{0}, plan_.plan().manifest().files().size());
    uint64_t readers = 0;
    for (uint32_t host = 0; host < traffic_.size(); ++host) {
      readers += std::ranges::any_of(files, [&](size_t file) { return may_read_(host, file); });
    }
    return readers;
  }

  uint32_t Choose(const Choice& choice, std::span<const BlockCopy> block_copies,
                  std::optional<uint32_t> current, uint64_t share) const {
    const uint32_t file = plan_.FileOf(choice.block);
    const bool may_go_on = current.has_value() && may_read_(*current, file) &&
                           traffic_[*current].storage_bytes + choice.bytes / 2 <= share;
    if (may_go_on && std::ranges::any_of(block_copies, [&](const BlockCopy& block_copy) {
          return IsWantedBy(block_copy, *current);
        })) {
      return *current;
    }
    std::optional<uint32_t> idlest;
    const auto consider = [&](uint32_t host) {
      const bool idler =
          !idlest.has_value() || traffic_[host].storage_bytes < traffic_[*idlest].storage_bytes;
      if (idler && may_read_(host, file)) idlest = host;
    };
    for (const BlockCopy& block_copy : block_copies)
      std::ranges::for_each(block_copy.want->hosts, consider);
    if (idlest.has_value()) return *idlest;
    if (may_go_on) return *current;
    for (uint32_t host = 0; host < traffic_.size(); ++host) consider(host);
    CHECK(idlest.has_value()) << "no host may read file " << file;
    return *idlest;
  }

  void Count(uint32_t host, std::span<const BlockCopy> block_copies) {
    Traffic& traffic = traffic_[host];
    for (const BlockCopy& block_copy : block_copies) {
      const uint64_t kept = IsWantedBy(block_copy, host) ? WireBytes(block_copy.copy) : 0;
      traffic.sent_bytes += WireBytes(block_copy.copy) * block_copy.want->hosts.size() - kept;
      traffic.received_bytes -= kept;
    }
  }

  const ExchangePlan& plan_;
  const MayRead may_read_;
  const Wants wants_;
  std::vector<Traffic>& traffic_;
  std::vector<Choice> choices_;  // For each block that has bytes from storage, in order.
};

// Each host's traffic if it read nothing itself and received everything.
std::vector<Traffic> AllReceived(const ExchangePlan& plan) {
  std::vector<std::pair<const Plan::Source*, uint64_t>> uses(plan.plan().forms().size());
  for (const Plan::Source& source : plan.plan().sources()) {
    uses[source.form] = {&source, uses[source.form].second + 1};
  }
  std::vector<Traffic> traffic(plan.plan().hosts().size());
  const Wants wants(plan, std::nullopt, plan.AllDevices());
  for (const auto& [source, count] : uses) {
    for (const Want& want : wants.Of(*source)) {
      for (const uint32_t host : want.hosts) {
        traffic[host].received_bytes += count * WireBytes(want.copy);
      }
    }
  }
  return traffic;
}

// Divides the blocks that `source_id` spans equally among the source peers that hold it.
void AddPeerTransfers(const ExchangePlan& plan, uint32_t source_id,
                      std::vector<ReadAssignment>& read_assignments) {
  const SourceMap& source_map = plan.source_map();
  Range blocks{.begin = plan.blocks()};
  for (const Plan::Source& source : plan.plan().sources()) {
    if (source_map.BoxesOf(source_id, source_map.KindOf(source.target))->empty()) continue;
    const Range own = plan.BlocksOf(source);
    blocks = {std::min(blocks.begin, own.begin), own.end};
  }
  const std::span<const uint32_t> holders = source_map.HoldersOf(source_id);
  for (size_t i = 0; i < holders.size() && !blocks.empty(); ++i) {
    const Range run{blocks.begin + blocks.size() * i / holders.size(),
                    blocks.begin + blocks.size() * (i + 1) / holders.size()};
    if (!run.empty())
      read_assignments.push_back({.source_id = source_id, .sender = holders[i], .runs = {run}});
  }
}

}  // namespace

ReadAssignments AssignReads(const ExchangePlan& plan, MayRead may_read) {
  ReadAssignments result{.traffic = AllReceived(plan)};
  if (plan.source_map().BytesOf(kStorageSource) > 0) {
    result.read_assignments = ReadAssigner(plan, may_read, result.traffic).Divide();
  }
  for (uint32_t source_id = kStorageSource + 1; source_id < plan.source_map().size(); ++source_id) {
    AddPeerTransfers(plan, source_id, result.read_assignments);
  }
  return result;
}

}  // namespace weightlift
