#include "loader/plan/exchange_plan.h"

#include <algorithm>
#include <bit>
#include <ranges>
#include <utility>

namespace weightlift {
namespace {

constexpr uint64_t kMaxBlockBytes = 4 * kMiB;
constexpr uint64_t kMaxSlots = 64;

ExchangeStaging StagingFor(uint64_t bytes, uint64_t hosts, uint64_t budget, uint64_t overhang) {
  // Many blocks for each host keep them level, and leave little to send after the last read.
  const uint64_t by_size = std::clamp(bytes / hosts / 32, 256 * kKiB, kMaxBlockBytes);
  // Under four pages, blocks are smaller than a page, so that each kind of slot is still there.
  const uint64_t by_budget = std::max(budget / 32, std::min(budget / 4, kPageBytes));
  const uint64_t block = std::max(std::bit_floor(std::min(by_size, by_budget)), 2 * overhang);
  const auto quarter = static_cast<uint32_t>(
      std::clamp<uint64_t>(CeilDiv(bytes, block), 1, std::min(budget / block, kMaxSlots) / 4));
  return {.block_bytes = block,
          .read_slots = 2 * quarter,
          .pack_slots = quarter,
          .inbound_slots = quarter};
}

}  // namespace

ExchangePlan::ExchangePlan(const Plan& plan, const std::optional<Resident>& resident)
    : plan_(&plan), source_map_(plan, resident), first_blocks_{0} {
  uint64_t bytes = 0;
  for (uint32_t source_id = 0; source_id < source_map_.size(); ++source_id)
    bytes += source_map_.BytesOf(source_id);
  const uint64_t overhang = plan.straddles() ? kPageBytes : 0;
  staging_ = StagingFor(bytes, plan.hosts().size(), plan.options().staging_bytes, overhang);
  step_bytes_ = staging_.block_bytes - overhang;
  for (const StoredFile& file : plan.manifest().files()) {
    first_blocks_.push_back(first_blocks_.back() + CeilDiv(file.size, step_bytes_));
  }
}

uint32_t ExchangePlan::FileOf(uint64_t block) const {
  return std::ranges::upper_bound(first_blocks_, block) - first_blocks_.begin() - 1;
}

Range ExchangePlan::RangeOf(uint64_t block) const {
  const uint64_t begin = (block - first_blocks_[FileOf(block)]) * step_bytes_;
  return {begin, begin + step_bytes_};
}

std::span<const Plan::Source> ExchangePlan::SourcesFrom(uint64_t block) const {
  const auto start = std::pair(FileOf(block), RangeOf(block).begin);
  const std::vector<Plan::Source>& sources = plan_->sources();
  const auto ends_before = [&](const Plan::Source& source) {
    return std::pair(source.file, source.offset + plan_->forms()[source.form].bytes) <= start;
  };
  return {std::ranges::partition_point(sources, ends_before), sources.end()};
}

uint64_t ExchangePlan::FirstBlockOf(const Plan::Source& source) const {
  return first_blocks_[source.file] + source.offset / step_bytes_;
}

Range ExchangePlan::BlocksOf(const Plan::Source& source) const {
  const uint64_t end = CeilDiv(source.offset + plan_->forms()[source.form].bytes, step_bytes_);
  return {FirstBlockOf(source), first_blocks_[source.file] + end};
}

std::span<const Plan::Source> ExchangePlan::SourcesIn(uint64_t block) const {
  const std::span<const Plan::Source> rest = SourcesFrom(block);
  const auto within = [&](const Plan::Source& source) { return FirstBlockOf(source) <= block; };
  return {rest.begin(), std::ranges::partition_point(rest, within)};
}

uint64_t ExchangePlan::NextWithSource(uint64_t block) const {
  if (block >= blocks()) return blocks();
  const std::span<const Plan::Source> rest = SourcesFrom(block);
  return rest.empty() ? blocks() : std::max(block, FirstBlockOf(rest.front()));
}

uint32_t ExchangePlan::HostOf(uint32_t global_device) const {
  const auto hosts = std::views::iota(0U, static_cast<uint32_t>(plan_->hosts().size()));
  const auto starts_by = [&](uint32_t host) { return plan_->FirstDevice(host) <= global_device; };
  return std::ranges::partition_point(hosts, starts_by) - hosts.begin() - 1;
}

}  // namespace weightlift
