#include "loader/plan/strategy.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status.h"
#include "base/text.h"
#include "loader/plan/host_plan.h"
#include "loader/plan/wanted_ranges.h"

namespace weightlift {
namespace {

// Reads that come to no more than this many times the bytes count as reading them once.
constexpr double kOnce = 1.02;

double BytesWanted(const Plan& plan, std::span<const Put> puts) {
  uint64_t bytes = 0;
  WantedRanges ranges(puts, plan.max_gap());
  for (Range range = ranges.Next(); !range.empty(); range = ranges.Next()) bytes += range.size();
  return static_cast<double>(bytes);
}

// Whether these hosts, each by itself, would read more than they do together.
absl::StatusOr<bool> ReadsOverlap(const Plan& plan, std::span<const uint32_t> hosts) {
  struct Form {
    const Plan::Source* source = nullptr;
    double uses = 0;
    std::vector<Put> puts;
  };
  std::vector<Form> forms(plan.forms().size());
  for (const Plan::Source& source : plan.sources()) {
    forms[source.form].source = &source;
    ++forms[source.form].uses;
  }
  double apart = 0;
  for (const uint32_t host : hosts) {
    WL_ASSIGN_OR_RETURN(const HostPlan part, HostPlan::Create(plan, host));
    for (Form& form : forms) {
      const std::span<const Put> puts = part.PutsOf(*form.source);
      apart += form.uses * BytesWanted(plan, puts);
      form.puts.insert(form.puts.end(), puts.begin(), puts.end());
    }
  }
  double together = 0;
  for (const Form& form : forms) together += form.uses * BytesWanted(plan, form.puts);
  return apart > kOnce * together;
}

// The bytes that the strategy "local" would read, summed over hosts, beside the bytes loaded.
struct LocalReads {
  double loaded = 0;
  double all = 0;
  double shared = 0;
  double shared_uncached = 0;

  bool IsOnce(double bytes) const { return bytes <= kOnce * loaded; }
  std::string Describe(double bytes) const {
    return absl::StrFormat("%s, %.2f times the bytes loaded",
                           FormatBytes(static_cast<uint64_t>(bytes)),
                           bytes / std::max(loaded, 1.0));
  }
};

LocalReads MeasureLocalReads(const Plan& plan, const v1::Report& measured,
                             std::span<const HostSituation> hosts) {
  LocalReads reads;
  reads.loaded = static_cast<double>(SourceMap(plan, std::nullopt).BytesOf(kStorageSource));
  for (int i = 0; i < measured.hosts_size(); ++i) {
    const auto bytes = static_cast<double>(measured.hosts(i).storage_bytes());
    reads.all += bytes;
    if (!hosts[i].shared) continue;
    reads.shared += bytes;
    reads.shared_uncached += bytes * (1 - std::clamp(hosts[i].cached, 0.0, 1.0));
  }
  return reads;
}

absl::StatusOr<std::vector<bool>> ThroughCache(const Plan& plan, const v1::Report& measured,
                                               std::span<const HostSituation> hosts,
                                               const LocalReads& reads) {
  std::vector<bool> through_cache(hosts.size());
  if (plan.remote() || reads.IsOnce(reads.all)) return through_cache;
  std::map<std::string_view, std::vector<uint32_t>> machines;
  for (uint32_t host = 0; host < hosts.size(); ++host) {
    if (!hosts[host].machine.empty()) machines[hosts[host].machine].push_back(host);
  }
  for (const auto& [machine, neighbours] : machines) {
    if (neighbours.size() == 1) continue;
    uint64_t bytes = 0;
    for (const uint32_t host : neighbours) {
      bytes += measured.hosts(static_cast<int>(host)).storage_bytes();
    }
    if (reads.IsOnce(static_cast<double>(bytes))) {
      WL_ASSIGN_OR_RETURN(const bool overlap, ReadsOverlap(plan, neighbours));
      if (!overlap) continue;
    }
    for (const uint32_t host : neighbours) through_cache[host] = hosts[host].cached < 1;
  }
  return through_cache;
}

// The best strategy if every host could be reached.
StrategyChoice Prefer(const Plan& plan, std::string_view asked, size_t hosts,
                      const std::vector<std::string>& lacking, uint64_t peer_bytes,
                      const LocalReads& reads) {
  if (asked == "local") return {.reason = "It was asked for."};
  if (peer_bytes > 0) {
    return {.exchange = true,
            .reason = absl::StrCat("Workers already hold ", FormatBytes(peer_bytes), " of the ",
                                   FormatBytes(static_cast<uint64_t>(reads.loaded)), " to load.")};
  }
  if (!lacking.empty()) {
    return {.exchange = true,
            .reason = absl::StrCat("Files are missing on ", lacking.size(), " of ",
                                   Count(hosts, "host"), ", so the others read them.")};
  }
  if (hosts == 1) return {.reason = "There is one host."};
  if (asked == "exchange") return {.exchange = true, .reason = "It was asked for."};
  if (NeedsFewReaders(plan)) {
    return {.exchange = true,
            .reason = plan.options().cache
                          ? "A file is cached only by a host that reads all of it."
                          : "The Hub rations its links, and each reader of a file takes one."};
  }
  if (reads.IsOnce(reads.all)) {
    return {.reason = absl::StrCat("The hosts' shards are disjoint: together they read ",
                                   reads.Describe(reads.all), ".")};
  }
  if (reads.shared == 0) return {.reason = "The files are on local disks."};
  if (reads.IsOnce(reads.shared)) {
    return {.reason =
                absl::StrCat("Most hosts have the files on local disks: shared storage serves ",
                             reads.Describe(reads.shared), ".")};
  }
  if (reads.IsOnce(reads.shared_uncached)) {
    return {.reason = absl::StrCat("The files are cached: shared storage serves ",
                                   reads.Describe(reads.shared_uncached), ".")};
  }
  return {
      .exchange = true,
      .reason = absl::StrCat("The hosts' reads overlap: under local, shared storage would serve ",
                             reads.Describe(reads.shared_uncached), "."),
      .goes_by_rates = true};
}

}  // namespace

absl::StatusOr<StrategyChoice> ChooseStrategy(const Plan& plan, const v1::Report& measured,
                                              std::string_view asked,
                                              std::span<const HostSituation> hosts,
                                              uint64_t peer_bytes) {
  std::vector<std::string> lacking;
  std::vector<std::string> unreachable;
  for (const HostSituation& host : hosts) {
    if (host.missing_files > 0) {
      lacking.push_back(absl::StrCat(host.label, " lacks ", Count(host.missing_files, "file")));
    }
    if (!host.reachable) unreachable.push_back(host.label);
  }
  const LocalReads reads = MeasureLocalReads(plan, measured, hosts);
  StrategyChoice choice = Prefer(plan, asked, hosts.size(), lacking, peer_bytes, reads);
  if (plan.remote()) choice.goes_by_rates = false;  // Its bytes may be billed or rationed.
  if (choice.exchange && !unreachable.empty()) {
    const std::string obstacle =
        absl::StrCat("other workers have no way to reach ", ListSome(unreachable));
    if (!lacking.empty()) {
      return absl::FailedPreconditionError(absl::StrCat(ListSome(lacking), ", and ", obstacle,
                                                        "; give every host the whole checkpoint"));
    }
    if (asked == "exchange" && hosts.size() > 1) {
      return absl::FailedPreconditionError(absl::StrCat(obstacle, "; use --strategy local"));
    }
    choice = {.reason = absl::StrCat("An exchange would read less, but ", obstacle, "."),
              .awaits_peers = true};
  }
  if (!choice.exchange) {
    WL_ASSIGN_OR_RETURN(choice.through_cache, ThroughCache(plan, measured, hosts, reads));
  } else if (!lacking.empty()) {
    choice.warnings.push_back(
        absl::StrCat(ListSome(lacking), " of the checkpoint; other workers will send those bytes"));
  }
  return choice;
}

void ReportStrategy(const StrategyChoice& choice, v1::Report& report) {
  report.set_strategy(choice.exchange ? "exchange" : "local");
  report.set_strategy_reason(choice.reason);
  for (const std::string& warning : choice.warnings) report.add_warnings(warning);
}

void ReportReadAssignments(const ExchangePlan& plan, const ReadAssignments& read_assignments,
                           v1::Report& report) {
  for (int i = 0; i < report.hosts_size(); ++i) {
    v1::HostReport& host = *report.mutable_hosts(i);
    host.set_staging_bytes(plan.staging().bytes());
    host.set_storage_bytes(read_assignments.traffic[i].storage_bytes);
    host.set_sent_bytes(read_assignments.traffic[i].sent_bytes);
    host.set_received_bytes(read_assignments.traffic[i].received_bytes);
  }
}

absl::Status ImagineStrategy(const Plan& plan, std::string_view asked, bool shared, double cached,
                             v1::Report& report) {
  const std::vector hosts(plan.hosts().size(), HostSituation{.shared = shared, .cached = cached});
  WL_ASSIGN_OR_RETURN(const StrategyChoice choice,
                      ChooseStrategy(plan, report, asked, hosts, /*peer_bytes=*/0));
  ReportStrategy(choice, report);
  if (choice.exchange) {
    const ExchangePlan exchange(plan);
    ReportReadAssignments(exchange, AssignReads(exchange, [](uint32_t, uint32_t) { return true; }),
                          report);
  }
  return absl::OkStatus();
}

}  // namespace weightlift
