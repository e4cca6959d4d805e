#include "loader/plan/read_assignments.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <ranges>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/log/check.h"
#include "loader/plan/chunks.h"
#include "loader/plan/wants.h"

namespace weightlift {
namespace {

using MayRead = absl::FunctionRef<bool(uint32_t host, uint32_t file)>;

// Hosts read a block apart if that costs storage at most this much more, where each read counts for
// a page beyond its bytes, or in an object store for so many.
constexpr double kMostCostApart = 1.015;
constexpr uint64_t kRemoteReadCost = 64 * kKiB;

// Some bytes of a block, as sent, and the hosts that want them.
struct Share {
  bool IsFor(uint32_t host) const { return std::ranges::binary_search(hosts, host); }

  std::span<const uint32_t> hosts;
  uint64_t bytes = 0;
};

uint64_t BytesToRead(const Plan& plan, std::span<const BlockCopy> block_copies) {
  uint64_t bytes = 0;
  for (const Range& range : RangesToRead(block_copies, plan)) bytes += range.size();
  return bytes;
}

// The assignment of a reading host to each block that comes from storage, while it is worked out.
class ReadAssigner {
 public:
  // `wants` are those of all devices, from storage.
  ReadAssigner(const ExchangePlan& plan, const Wants& wants, MayRead may_read,
               std::vector<Traffic>& traffic)
      : plan_(plan),
        may_read_(may_read),
        wants_(wants),
        traffic_(traffic),
        own_reads_(traffic.size()) {}

  std::vector<ReadAssignment> Divide() {
    const bool may_read_apart = !NeedsFewReaders(plan_.plan());
    uint64_t total = 0;
    for (uint64_t block = plan_.NextWithSource(0); block < plan_.blocks();
         block = plan_.NextWithSource(block + 1)) {
      const std::vector<BlockCopy> block_copies = wants_.In(block);
      if (block_copies.empty()) continue;
      const uint64_t bytes = BytesToRead(plan_.plan(), block_copies);
      total += bytes;
      if (may_read_apart && ReadApart(block, block_copies, bytes)) {
        apart_.push_back(block);
      } else {
        Choice& choice = choices_.emplace_back(block, bytes, FreedomOf(block, block_copies));
        choice.shares.begin = shares_.size();
        for (const BlockCopy& block_copy : block_copies) {
          const std::span<const uint32_t> hosts = block_copy.want->hosts;
          if (shares_.size() == choice.shares.begin || shares_.back().hosts.data() != hosts.data())
            shares_.push_back({hosts});
          shares_.back().bytes += WireBytes(block_copy.copy);
        }
        choice.shares.end = shares_.size();
      }
    }
    const uint64_t quota = CeilDiv(total, std::max<uint64_t>(Readers(), 1));
    const double most = WholeFileSlack(plan_.plan()) * static_cast<double>(quota);
    if (most > 0 && apart_.empty() && GiveWholeFiles(most)) {
      return AsReadAssignments();
    }
    // Blocks with the fewest possible readers come first, so that the rest even out the shares.
    for (const Freedom freedom : {Freedom::kOneHost, Freedom::kSomeHosts, Freedom::kAnyHost}) {
      std::optional<uint32_t> current;
      for (Choice& choice : choices_) {
        if (choice.freedom != freedom) continue;
        const auto shares = std::span(shares_).subspan(choice.shares.begin, choice.shares.size());
        current = choice.host = Choose(choice, shares, current, quota);
        traffic_[choice.host].storage_bytes += choice.bytes;
        Count(choice.host, shares);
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
    Range shares;  // Of `shares_`.
  };

  // Has each host that wants some of the block read that for itself, if it costs storage little.
  bool ReadApart(uint64_t block, std::span<const BlockCopy> block_copies, uint64_t bytes) {
    const auto most = static_cast<uint64_t>(kMostCostApart * static_cast<double>(bytes));
    const uint64_t read_cost = plan_.plan().remote() ? kRemoteReadCost : kPageBytes;
    uint64_t cost = 0;
    for (const BlockCopy& block_copy : block_copies) {
      cost += block_copy.copy.SourceHull().size() * block_copy.want->hosts.size();
      if (cost > most) return false;
    }
    std::map<uint32_t, std::vector<BlockCopy>> by_host;
    for (const BlockCopy& block_copy : block_copies) {
      for (const uint32_t host : block_copy.want->hosts) {
        by_host[host].push_back(block_copy);
        if (by_host.size() * read_cost > most - bytes) return false;
      }
    }
    cost = 0;
    for (const auto& [host, own] : by_host) {
      if (!may_read_(host, plan_.FileOf(block))) return false;
      for (const Range& range : RangesToRead(own, plan_.plan())) cost += range.size() + read_cost;
    }
    if (by_host.size() == 1 || cost > most) return false;
    for (const auto& [host, own] : by_host) {
      const uint64_t own_bytes = BytesToRead(plan_.plan(), own);
      std::vector<Range>& runs = own_reads_[host].runs;
      if (runs.empty() || runs.back().end != block) runs.push_back({.begin = block});
      runs.back().end = block + 1;
      own_reads_[host].bytes += own_bytes;
      traffic_[host].storage_bytes += own_bytes;
      for (const BlockCopy& block_copy : own)
        traffic_[host].received_bytes -= WireBytes(block_copy.copy);
    }
    return true;
  }

  // Gives the files, the largest first, each to the idlest host that wants some of it, unless one
  // would then read over `most` bytes. Returns whether it has.
  bool GiveWholeFiles(double most) {
    std::vector<std::pair<uint64_t, std::span<Choice>>> files;
    for (std::span<Choice> rest = choices_; !rest.empty();
         rest = rest.subspan(files.back().second.size())) {
      const uint64_t end = plan_.BlocksOf(plan_.FileOf(rest.front().block)).end;
      auto& [bytes, own] = files.emplace_back(
          0, std::span(rest.begin(), std::ranges::lower_bound(rest, end, {}, &Choice::block)));
      for (const Choice& choice : own) bytes += choice.bytes;
    }
    std::ranges::stable_sort(files, std::greater(), [](const auto& file) { return file.first; });
    std::vector<uint64_t> loads(traffic_.size());
    for (const auto& [bytes, own] : files) {
      const uint32_t reader = ReaderOfFile(own, loads);
      loads[reader] += bytes;
      if (static_cast<double>(loads[reader]) > most) return false;
      for (Choice& choice : own) choice.host = reader;
    }
    for (const Choice& choice : choices_) {
      traffic_[choice.host].storage_bytes += choice.bytes;
      Count(choice.host, std::span(shares_).subspan(choice.shares.begin, choice.shares.size()));
    }
    return true;
  }

  uint32_t ReaderOfFile(std::span<const Choice> choices, std::span<const uint64_t> loads) const {
    const uint32_t file = plan_.FileOf(choices.front().block);
    std::vector<bool> takes(loads.size());
    absl::flat_hash_set<const uint32_t*> seen;
    for (size_t i = choices.front().shares.begin; i < choices.back().shares.end; ++i) {
      if (!seen.insert(shares_[i].hosts.data()).second) continue;
      for (const uint32_t host : shares_[i].hosts) takes[host] = true;
    }
    return std::ranges::min(std::views::iota(0U, static_cast<uint32_t>(loads.size())), {},
                            [&](uint32_t host) {
                              return std::tuple(!may_read_(host, file), !takes[host], loads[host]);
                            });
  }

  Freedom FreedomOf(uint64_t block, std::span<const BlockCopy> block_copies) const {
    const uint32_t file = plan_.FileOf(block);
    const auto is_for_all = [&](const BlockCopy& one) {
      return one.want->hosts.size() == traffic_.size();
    };
    if (std::ranges::any_of(block_copies, is_for_all)) return Freedom::kAnyHost;
    std::vector<bool> takes(traffic_.size());
    size_t takers = 0;
    for (const BlockCopy& block_copy : block_copies) {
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
    for (const auto& [block, bytes, freedom, host, shares] : choices_) {
      std::vector<Range>& runs = read_assignments[host].runs;
      const bool goes_on = std::exchange(previous, host) == host &&
                           runs.back().end >= plan_.BlocksOf(plan_.FileOf(block)).begin &&
                           std::ranges::lower_bound(apart_, runs.back().end) ==
                               std::ranges::lower_bound(apart_, block);
      if (!goes_on) runs.push_back({.begin = block});
      runs.back().end = block + 1;
      read_assignments[host].sender = host;
      read_assignments[host].bytes += bytes;
    }
    for (uint32_t host = 0; host < own_reads_.size(); ++host) {
      ReadAssignment& own = read_assignments.emplace_back(own_reads_[host]);
      own.sender = host;
      own.for_itself = true;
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

  uint32_t Choose(const Choice& choice, std::span<const Share> shares,
                  std::optional<uint32_t> current, uint64_t quota) const {
    const uint32_t file = plan_.FileOf(choice.block);
    const bool may_go_on = current.has_value() && may_read_(*current, file) &&
                           traffic_[*current].storage_bytes + choice.bytes / 2 <= quota;
    if (may_go_on &&
        std::ranges::any_of(shares, [&](const Share& share) { return share.IsFor(*current); })) {
      return *current;
    }
    std::optional<uint32_t> idlest;
    const auto consider = [&](uint32_t host) {
      const bool idler =
          !idlest.has_value() || traffic_[host].storage_bytes < traffic_[*idlest].storage_bytes;
      if (idler && may_read_(host, file)) idlest = host;
    };
    for (const Share& share : shares) std::ranges::for_each(share.hosts, consider);
    if (idlest.has_value()) return *idlest;
    if (may_go_on) return *current;
    for (uint32_t host = 0; host < traffic_.size(); ++host) consider(host);
    CHECK(idlest.has_value()) << "no host may read file " << file;
    return *idlest;
  }

  void Count(uint32_t host, std::span<const Share> shares) {
    Traffic& traffic = traffic_[host];
    for (const Share& share : shares) {
      const uint64_t kept = share.IsFor(host) ? share.bytes : 0;
      traffic.sent_bytes += share.bytes * share.hosts.size() - kept;
      traffic.received_bytes -= kept;
    }
  }

  const ExchangePlan& plan_;
  const MayRead may_read_;
  const Wants& wants_;
  std::vector<Traffic>& traffic_;
  // Each block that has bytes from storage is in one of these two, in order.
  std::vector<Choice> choices_;
  std::vector<uint64_t> apart_;
  std::vector<Share> shares_;
  std::vector<ReadAssignment> own_reads_;  // By host.
};

// Each host's traffic if it read nothing itself and received everything.
std::vector<Traffic> AllReceived(const ExchangePlan& plan, const Wants& wants) {
  std::vector<std::pair<const Plan::Source*, uint64_t>> uses(plan.plan().forms().size());
  for (const Plan::Source& source : plan.plan().sources()) {
    uses[source.form] = {&source, uses[source.form].second + 1};
  }
  std::vector<Traffic> traffic(plan.plan().hosts().size());
  for (const auto& [source, count] : uses) {
    for (const Want& want : wants.Of(*source)) {
      for (const uint32_t host : want.hosts) {
        traffic[host].received_bytes += count * WireBytes(want.copy);
      }
    }
  }
  for (Traffic& host : traffic) host.wanted_bytes = host.received_bytes;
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
      read_assignments.push_back({.source_id = source_id,
                                  .sender = holders[i],
                                  .runs = {run},
                                  .bytes = source_map.BytesOf(source_id) / holders.size()});
  }
}

}  // namespace

bool NeedsFewReaders(const Plan& plan) {
  return plan.remote() && (plan.options().cache || plan.options().rationed_readers);
}

double WholeFileSlack(const Plan& plan) {
  if (plan.remote() && plan.options().cache) return std::numeric_limits<double>::infinity();
  const bool checks = plan.options().verify &&
                      std::ranges::any_of(plan.manifest().files(), &StoredFile::awaits_check);
  if (!checks) return 0;
  return NeedsFewReaders(plan) ? 1.25 : 1.1;
}

ReadAssignments AssignReads(const ExchangePlan& plan, MayRead may_read) {
  const Wants stored(plan, kStorageSource, plan.AllDevices(), Wants::Detail::kHosts);
  const Wants all(plan, std::nullopt, plan.AllDevices(), Wants::Detail::kHosts);
  ReadAssignments result{.traffic =
                             AllReceived(plan, plan.source_map().size() == 1 ? stored : all)};
  if (plan.source_map().BytesOf(kStorageSource) > 0) {
    result.read_assignments = ReadAssigner(plan, stored, may_read, result.traffic).Divide();
  }
  for (uint32_t source_id = kStorageSource + 1; source_id < plan.source_map().size(); ++source_id) {
    AddPeerTransfers(plan, source_id, result.read_assignments);
  }
  return result;
}

}  // namespace weightlift
