#include "cli/fetch.h"

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/status.h"
#include "base/text.h"
#include "cli/console.h"
#include "cli/progress_display.h"
#include "cli/report_output.h"
#include "cli/request.h"
#include "cli/table.h"
#include "loader/request/fetch.h"
#include "loader/storage/registry.h"

namespace weightlift {
namespace {

// Runs one of the two with a progress bar, and prints its warnings and its JSON.
absl::StatusOr<v1::FileReport> GoThroughFiles(const Flags& flags, const char* doing,
                                              decltype(FetchCheckpoint) operation) {
  WL_ASSIGN_OR_RETURN(const v1::LoadSpec spec, SpecFrom(flags));
  ProgressDisplay display(doing);
  const FileProgress progress{
      [&](uint64_t done, uint64_t total) { display.ShowBytes(done, total, SteadyNow()); },
      [](const std::string& name) {
        Say(absl::StrCat("waiting for another process that is fetching ", Printable(name)));
      }};
  WL_ASSIGN_OR_RETURN(v1::FileReport report, operation(*NewAnyStorage(flags.given_checkpoint),
                                                       flags.checkpoint, spec, progress));
  for (const std::string& warning : report.warnings()) Warn(warning);
  if (flags.json) PrintJson(report);
  return report;
}

}  // namespace

absl::Status RunFetch(const Flags& flags) {
  WL_ASSIGN_OR_RETURN(const v1::FileReport report,
                      GoThroughFiles(flags, "fetching", FetchCheckpoint));
  if (flags.json) return absl::OkStatus();
  uint64_t bytes = 0;
  uint64_t fetched = 0;
  for (const v1::FileReport::File& file : report.files()) {
    bytes += file.bytes();
    fetched += file.fetched_bytes();
  }
  Print(absl::StrCat(Printable(report.checkpoint()), " is in the cache: ", FormatBytes(bytes),
                     " in ", Count(report.files_size(), "file"), ", of which ",
                     FormatBytes(fetched), " was fetched now.\n"));
  return absl::OkStatus();
}

absl::Status RunVerify(const Flags& flags) {
  WL_ASSIGN_OR_RETURN(const v1::FileReport report,
                      GoThroughFiles(flags, "checking", VerifyCheckpoint));
  std::vector<Row> rows = {{"FILE", "SIZE", "RESULT"}};
  std::vector<std::string> unknown;
  absl::Status mismatch;
  for (const v1::FileReport::File& file : report.files()) {
    Row& row = rows.emplace_back(Row{file.name(), FormatBytes(file.bytes()), "ok"});
    if (file.hash().empty()) {
      row.back() = "no hash";
      unknown.push_back(Printable(file.name()));
    } else if (!file.error().empty()) {
      row.back() = "FAILED";
      mismatch.Update(absl::DataLossError(file.error()));
    }
  }
  if (!flags.json) PrintTable(rows, "lrl");
  if (!mismatch.ok() || unknown.empty()) return mismatch;
  return absl::FailedPreconditionError(
      absl::StrCat("no hash is known for ", ListSome(unknown),
                   "; there is one for a model on the Hub or in its cache, for an object that S3 "
                   "or GCS has a checksum of, and for what weightlift has fetched or saved"));
}

}  // namespace weightlift
