#include "coordinator/simulation/model_world.h"

#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "loader/plan/record.h"
#include "loader/plan/wants.h"

namespace weightlift {

Manifest ModelManifest(const std::string& checkpoint, const ModelFiles& files) {
  constexpr uint64_t kHeaderBytes = 64;
  const uint64_t bytes = std::stoull(checkpoint) * kMiB / kModelFiles;
  std::vector<StoredFile> stored;
  std::vector<StoredTensor> tensors;
  for (uint32_t file = 0; file < kModelFiles; ++file) {
    stored.push_back({.name = absl::StrCat("part", file),
                      .size = kHeaderBytes + bytes,
                      .header_bytes = kHeaderBytes,
                      .identity = absl::StrCat(files[file].identity),
                      .header_hash = files[file].content});
    tensors.push_back(
        {.name = absl::StrCat("w", file),
         .dtype = DType::kU8,
         .shape = {bytes},
         .pieces = {{.file = file, .offset = kHeaderBytes, .origin = Dims(1), .shape = {bytes}}}});
  }
  return Manifest::Create(std::move(stored), std::move(tensors)).value();
}

const ModelRoutes& ModelWorld::RoutesOf(const internal::LoadRecord& record,
                                        const internal::ResidentSourceSpec& resident_source) {
  const auto [known, is_new] = routes_.try_emplace(record.id());
  ModelRoutes& routes = known->second;
  if (!is_new) return routes;
  const auto manifest =
      std::make_shared<const Manifest>(ModelManifest(record.request().spec().checkpoint(), {}));
  const Plan plan = PlanOfRecord(manifest, record).value();
  const ExchangePlan exchange(plan, ResidentOf(manifest, resident_source).value());
  routes.block_bytes = exchange.staging().block_bytes;
  for (uint64_t block = 0; block < exchange.blocks(); ++block) {
    routes.file_of.push_back(exchange.FileOf(block));
  }
  for (uint32_t source_id = 0; source_id < exchange.source_map().size(); ++source_id) {
    std::vector<std::string>& holders = routes.holders.emplace_back();
    for (const uint32_t holder : exchange.source_map().HoldersOf(source_id)) {
      holders.push_back(resident_source.record().workers(static_cast<int>(holder)));
    }
    const Wants wants(exchange, source_id, {0, plan.hosts().size()});
    auto& wanted_by = routes.wanted_by.emplace_back();
    for (uint64_t block = 0; block < exchange.blocks(); ++block) {
      std::set<uint32_t> hosts;
      for (const BlockCopy& block_copy : wants.In(block)) {
        hosts.insert(block_copy.want->hosts.begin(), block_copy.want->hosts.end());
      }
      wanted_by.emplace_back(hosts.begin(), hosts.end());
    }
  }
  return routes;
}

void ModelWorld::Require(bool holds, std::string_view rule) {
  if (!holds) verdict_.Update(absl::InternalError(rule));
}

}  // namespace weightlift
