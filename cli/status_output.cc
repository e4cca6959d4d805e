#include "cli/status_output.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "cli/console.h"
#include "cli/table.h"

namespace weightlift {
namespace {

Row ModelRow(const v1::Model& model) {
  const Holdings held = HoldingsOf(model);
  std::string state = absl::AsciiStrToLower(v1::Model::State_Name(model.state()));
  if (model.state() == v1::Model::LOADING && model.total_bytes() > 0) {
    absl::StrAppend(&state, " ", model.done_bytes() * 100 / model.total_bytes(), "%");
  }
  if (held.dirty) absl::StrAppend(&state, ", dirty");
  const std::string& checkpoint =
      model.resolved_checkpoint().empty() ? model.checkpoint() : model.resolved_checkpoint();
  return {model.name(),
          model.version() == 0 ? "-" : absl::StrCat(model.version()),
          state,
          absl::StrCat(model.hosts_size()),
          FormatBytes(held.bytes),
          absl::StrCat(held.clients),
          model.layout(),
          model.mesh().empty() ? "-" : model.mesh(),
          model.dtype().empty() ? "stored" : model.dtype(),
          model.detail().empty() ? checkpoint : model.detail()};
}

Row WorkerRow(const v1::Worker& worker) {
  uint64_t resident = 0;
  uint64_t least_free = worker.devices().empty() ? 0 : UINT64_MAX;
  bool gpus = false;
  for (const v1::Worker::Device& device : worker.devices()) {
    resident += device.resident_bytes();
    least_free = std::min(least_free, device.free_bytes());
    gpus = !device.uuid().empty();
  }
  Row row = {worker.id(), worker.has_host_index() ? absl::StrCat(worker.host_index()) : "-",
             worker.draining() ? "draining" : "connected",
             absl::StrCat(worker.devices_size(), gpus ? " x cuda" : " x cpu")};
  if (worker.connected()) {
    row.insert(row.end(), {FormatBytes(resident), FormatBytes(worker.reserved_bytes()),
                           FormatBytes(least_free)});
  } else {
    row[2] = "disconnected";
  }
  return row;
}

}  // namespace

Holdings HoldingsOf(const v1::Model& model) {
  Holdings held;
  for (const v1::Model::Host& host : model.hosts()) {
    held.bytes += host.bytes();
    held.clients += host.clients();
    held.dirty = held.dirty || host.dirty();
  }
  return held;
}

void PrintStatus(const v1::ListResponse& list) {
  std::vector<Row> models = {{"NAME", "VERSION", "STATE", "HOSTS", "MEMORY", "ATTACHED", "LAYOUT",
                              "MESH", "DTYPE", "DETAIL"}};
  for (const v1::Model& model : list.models()) models.push_back(ModelRow(model));
  list.models().empty() ? Print("No models.\n") : PrintTable(models, "lrlrrrllll");
  if (const v1::Model& failed = list.last_failure(); list.has_last_failure()) {
    Print(absl::StrCat("Last failed load: ", Printable(failed.name()), ": ",
                       Printable(failed.error().message()), "\n"));
  }
  Print("\n");
  std::vector<Row> workers = {
      {"WORKER", "INDEX", "STATE", "DEVICES", "RESIDENT", "RESERVED", "FREE PER DEVICE"}};
  for (const v1::Worker& worker : list.workers()) workers.push_back(WorkerRow(worker));
  list.workers().empty() ? Print("No workers.\n") : PrintTable(workers, "lrllrrr");
}

}  // namespace weightlift
