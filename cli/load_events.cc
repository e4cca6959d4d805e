#include "cli/load_events.h"

#include <algorithm>

#include "base/clock.h"
#include "cli/report_output.h"

namespace weightlift {

void LoadEvents::Add(const v1::LoadEvent& event) {
  shards.insert(shards.end(), event.shards().begin(), event.shards().end());
  if (event.has_timeline()) {
    timelines.push_back(std::make_shared<const v1::Timeline>(event.timeline()));
  }
  if (!event.has_model()) return;
  model = event.model();
  display.Show(model, model.report(), SteadyNow());
}

void LoadEvents::Print(bool json) const {
  PrintReport(model.report(), [&](auto visit) { std::ranges::for_each(shards, visit); }, json);
}

}  // namespace weightlift
