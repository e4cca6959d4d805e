// What the coordinator and its workers remember of each model name, so that a version number is
// never given to other weights, and ranks that ask for no version cannot get different ones.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "weightlift/internal/control.pb.h"

namespace weightlift {

// A hash that is equal for loads that put the same bytes on each device. `record` is as it stands
// from Prepare on.
uint64_t WeightsId(const internal::LoadRecord& record);

// Whether ranks that attach with no version may have been given other weights than this load's.
// They get only the weights that the name had first, so all of them get the same. Versions on one
// device each are an exception, since an attachment is then the whole model.
bool CouldMix(const internal::LoadRecord& record);

// What a load adds to the history of its name when it starts, and when it commits.
internal::NameHistory HistoryAtStart(const internal::LoadRecord& record);
internal::NameHistory HistoryAtCommit(const internal::LoadRecord& record);

// The history of each model name, merged from any number of copies.
class NameHistories {
 public:
  // Returns whether `other` changed anything. Order and repeats do not matter.
  bool Merge(const internal::NameHistory& other);

  // Empty for a name that is new.
  const internal::NameHistory& Of(const std::string& name) const;
  const std::map<std::string, internal::NameHistory>& all() const { return by_name_; }

 private:
  std::map<std::string, internal::NameHistory> by_name_;
};

}  // namespace weightlift
