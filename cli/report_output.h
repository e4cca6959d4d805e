// Reports on stdout, for people and for programs.
#pragma once

#include <google/protobuf/message.h>

#include <cstddef>
#include <functional>

#include "weightlift/v1/report.pb.h"

namespace weightlift {

// On one line, with proto field names, and with fields at their defaults too.
void PrintJson(const google::protobuf::Message& message);

// Shards come one at a time, since all of a large job's would not fit in memory.
struct ShardList {
  size_t size = 0;
  std::function<v1::ShardReport(size_t)> at;
};

// `report` has no shards of its own. It is a plan's if it has no `seconds`.
void PrintReport(const v1::Report& report, const ShardList& shards, bool json);

}  // namespace weightlift
