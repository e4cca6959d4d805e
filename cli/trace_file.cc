#include "cli/trace_file.h"

#include <google/protobuf/wrappers.pb.h>

#include <algorithm>
#include <cerrno>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status.h"
#include "base/text.h"
#include "loader/request/request.h"

namespace weightlift {
namespace {

using TimelineSpan = v1::Timeline::Span;

std::string TraceString(std::string_view text) {
  google::protobuf::StringValue value;
  value.set_value(Printable(text));
  return ToJson(value);
}

// Perfetto drops a span that partly overlaps another of its thread. So a queue gets as many rows as
// it had spans at once.
std::vector<std::vector<const TimelineSpan*>> RowsOf(std::vector<const TimelineSpan*> spans) {
  std::ranges::stable_sort(spans, {}, &TimelineSpan::begin_ns);
  std::vector<std::vector<const TimelineSpan*>> rows;
  for (const TimelineSpan* span : spans) {
    const auto free = std::ranges::find_if(rows, [&](const auto& row) {
      return span->begin_ns() - row.back()->begin_ns() >=
             static_cast<int64_t>(row.back()->duration_ns());
    });
    (free == rows.end() ? rows.emplace_back() : *free).push_back(span);
  }
  return rows;
}

std::string ArgumentsOf(const TimelineSpan& span) {
  std::string arguments = absl::StrCat(R"("bytes":)", span.bytes());
  if (span.has_to_host()) absl::StrAppend(&arguments, R"(,"to_host":)", span.to_host());
  if (span.merged() > 0) absl::StrAppend(&arguments, R"(,"merged":)", span.merged());
  return arguments;
}

// Thread ids are unique in the whole trace and differ from process ids, as on a real system.
std::string EventsOf(const v1::Timeline& timeline, size_t pid, size_t& last_tid) {
  std::string events =
      absl::StrFormat(R"({"ph":"M","name":"process_name","pid":%d,"args":{"name":%s}})", pid,
                      TraceString(timeline.name()));
  std::vector<std::string> kinds;
  for (const std::string& kind : timeline.kinds()) kinds.push_back(TraceString(kind));
  std::vector<std::vector<const TimelineSpan*>> by_track(timeline.tracks_size());
  for (const TimelineSpan& span : timeline.spans()) {
    if (span.track() < by_track.size() && span.kind() < kinds.size()) {
      by_track[span.track()].push_back(&span);
    }
  }
  for (int track = 0; track < timeline.tracks_size(); ++track) {
    for (const std::vector<const TimelineSpan*>& row : RowsOf(std::move(by_track[track]))) {
      absl::StrAppendFormat(
          &events,
          ",\n"
          R"({"ph":"M","name":"thread_name","pid":%d,"tid":%d,"args":{"name":%s}})",
          pid, ++last_tid, TraceString(timeline.tracks(track)));
      for (const TimelineSpan* span : row) {
        // Whole microseconds, since a reader's rounding of fractions could make neighbours overlap.
        const int64_t begin = std::max<int64_t>(span->begin_ns(), 0) / 1000;
        const int64_t end =
            std::max<int64_t>(span->begin_ns() + static_cast<int64_t>(span->duration_ns()), 0) /
            1000;
        absl::StrAppendFormat(
            &events,
            ",\n"
            R"({"ph":"X","name":%s,"pid":%d,"tid":%d,"ts":%d,"dur":%d,"args":{%s}})",
            kinds[span->kind()], pid, last_tid, begin, end - begin, ArgumentsOf(*span));
      }
    }
  }
  return events;
}

}  // namespace

absl::StatusOr<TraceFile> TraceFile::Open(const std::string& path) {
  TraceFile trace;
  if (path.empty()) return trace;
  const std::string cannot = absl::StrCat("cannot write the trace to ", Printable(path), ": ");
  if (path.ends_with(".safetensors") || path.ends_with(".safetensors.index.json")) {
    return absl::InvalidArgumentError(cannot + "that is the name of a checkpoint");
  }
  trace.path_ = path;
  trace.file_.reset(std::fopen(path.c_str(), "we"));
  if (trace.file_ == nullptr) return absl::InvalidArgumentError(cannot + ErrnoText(errno));
  return trace;
}

absl::Status TraceFile::Write(std::span<const std::shared_ptr<const v1::Timeline>> timelines) {
  if (file_ == nullptr) return absl::OkStatus();
  int error = 0;
  const auto put = [&](std::string_view text) {
    if (error == 0 && std::fwrite(text.data(), 1, text.size(), file_.get()) != text.size())
      error = errno;
  };
  put(R"({"displayTimeUnit":"ms","traceEvents":[)");
  size_t last_tid = timelines.size();
  for (size_t i = 0; i < timelines.size(); ++i) {
    put(i == 0 ? "\n" : ",\n");
    put(EventsOf(*timelines[i], i + 1, last_tid));
  }
  put("\n]}\n");
  if (std::fclose(file_.release()) != 0 && error == 0) error = errno;
  if (error == 0 && !timelines.empty()) return absl::OkStatus();
  return absl::DataLossError(
      absl::StrCat("cannot write the trace to ", Printable(path_), ": ",
                   error != 0 ? ErrnoText(error) : "the coordinator has none, as after a restart"));
}

}  // namespace weightlift
