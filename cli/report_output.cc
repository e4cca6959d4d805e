#include "cli/report_output.h"

#include <algorithm>
#include <map>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/text.h"
#include "cli/console.h"
#include "cli/table.h"
#include "loader/checkpoint/messages.h"
#include "loader/request/request.h"

namespace weightlift {
namespace {

void PrintReportJson(const v1::Report& report, const ShardList& shards) {
  const std::string json = ToJson(report);
  constexpr std::string_view kOpening = R"("shards":[)";
  const size_t inside = json.find(kOpening) + kOpening.size();
  Print(std::string_view(json).substr(0, inside));
  // A line each: mpirun takes minutes to pass on a line of many megabytes.
  const char* separator = "\n";
  shards([&](const v1::ShardReport& shard) {
    Print(absl::StrCat(std::exchange(separator, ",\n"), ToJson(shard)));
  });
  Print(absl::StrCat(std::string_view(json).substr(inside), "\n"));
}

std::string Span(const std::string& low, const std::string& high) {
  return low == high ? low : absl::StrCat(low, "-", high);
}

// Hosts that have come to read for themselves had an exchange before that.
bool HasTraffic(const v1::Report& report) {
  return report.strategy() == "exchange" ||
         std::ranges::any_of(report.hosts(), &v1::HostReport::sent_bytes);
}

// All but the host's number.
Row HostCells(const v1::HostReport& host, bool loaded, bool exchange) {
  const auto [least, most] =
      std::ranges::minmax_element(host.devices(), {}, &v1::DeviceReport::bytes);
  const std::string& name = host.devices(0).name();
  Row cells = {absl::StrCat(host.devices_size(), " x ", name.substr(0, name.find(':'))),
               Span(FormatBytes(least->bytes()), FormatBytes(most->bytes())),
               Span(absl::StrCat(least->buffers_size()), absl::StrCat(most->buffers_size())),
               FormatBytes(host.staging_bytes()), FormatBytes(host.storage_bytes())};
  if (exchange) {
    cells.insert(cells.end(), {FormatBytes(host.sent_bytes()), FormatBytes(host.received_bytes())});
  }
  if (loaded) {
    const uint64_t cached = host.cached_bytes() * 100 / std::max<uint64_t>(host.storage_bytes(), 1);
    cells.push_back(absl::StrCat(cached, "%"));
    cells.push_back(absl::StrFormat("%.2f s", host.seconds()));
  }
  return cells;
}

// Neighbours that look alike share a row.
void PrintHosts(const v1::Report& report, bool loaded) {
  std::vector<Row> rows = {{"HOST", "DEVICES", "PER DEVICE", "BUFFERS", "STAGING", "READ"}};
  const bool exchange = HasTraffic(report);
  if (exchange) rows[0].insert(rows[0].end(), {"SENT", "RECEIVED"});
  if (loaded) rows[0].insert(rows[0].end(), {"CACHED", "TIME"});
  for (int first = 0, end = 0; first < report.hosts_size(); first = end) {
    Row cells = HostCells(report.hosts(end++), loaded, exchange);
    while (end < report.hosts_size() && HostCells(report.hosts(end), loaded, exchange) == cells)
      ++end;
    cells.insert(cells.begin(), Span(absl::StrCat(first), absl::StrCat(end - 1)));
    rows.push_back(std::move(cells));
  }
  for (const v1::HostReport& source_peer : report.lenders()) {
    rows.push_back({Printable(source_peer.worker_id()), "resident", "-", "-", "-", "-",
                    FormatBytes(source_peer.sent_bytes()), "-", "-", "-"});
  }
  PrintTable(rows, "llrrrrrrrr");
}

void PrintFallbacks(const v1::Report& report) {
  std::map<std::string, std::vector<std::string>> hosts_by_note;
  for (int i = 0; i < report.hosts_size(); ++i) {
    for (const std::string& note : report.hosts(i).fallbacks()) {
      hosts_by_note[note].push_back(absl::StrCat(i));
    }
  }
  for (const auto& [note, hosts] : hosts_by_note) {
    Print(absl::StrCat(hosts.size() == 1 ? "Host " : "Hosts ", ListSome(hosts), ": ",
                       Printable(note), "\n"));
  }
}

void PrintSummary(const v1::Report& report, bool loaded) {
  uint64_t read = 0;
  uint64_t devices = 0;
  uint64_t scratch = 0;
  for (const v1::HostReport& host : report.hosts()) {
    read += host.storage_bytes();
    devices += host.devices_size();
    for (const v1::DeviceReport& device : host.devices()) {
      scratch = std::max(scratch, device.scratch_bytes());
    }
  }
  const std::string skipped =
      report.skipped_tensors() == 0 ? "" : absl::StrCat(", ", report.skipped_tensors(), " skipped");
  Print(absl::StrCat("\n", loaded ? "Loaded " : "Would load ", Count(report.tensors(), "tensor"),
                     " (checkpoint ", FormatBytes(report.checkpoint_bytes()), skipped, ") onto ",
                     Count(devices, "device"), " of ", Count(report.hosts_size(), "host"),
                     ", mesh ", Printable(report.mesh()),
                     loaded ? absl::StrFormat(", in %.2f s", report.seconds()) : "", ".\n"));
  if (const auto& kept = report.kept_f32_tensors(); !kept.empty()) {
    Print(absl::StrCat(
        "Left in F32 for their precision: ", QuoteSome(std::vector(kept.begin(), kept.end())),
        ". A rule's dtype overrides that.\n"));
  }
  if (scratch > 0 && !loaded) {
    Print(absl::StrCat("Casts would take up to ", FormatBytes(scratch),
                       " more of a GPU while they run.\n"));
  }
  if (read == 0 && !report.lenders().empty()) {
    return Print(absl::StrCat("Strategy ", report.strategy(), " read no weights from storage.\n"));
  }
  const auto bytes = static_cast<double>(read);
  Print(
      absl::StrFormat("Strategy %s %s %s, %.2f times the checkpoint%s.\n", report.strategy(),
                      loaded ? "read" : "would read", FormatBytes(read),
                      bytes / static_cast<double>(std::max<uint64_t>(report.checkpoint_bytes(), 1)),
                      loaded ? absl::StrCat(", at ", FormatRate(bytes / report.seconds())) : ""));
}

void PrintLimit(const v1::Report& report) {
  std::string stage = Printable(report.limited_by());
  if (stage == "network") stage = "the network";
  if (stage == "cpu") stage = "the CPU";
  if (stage == "device_copy") stage = "device copies";
  const bool alone = report.hosts_size() + report.lenders_size() == 1;
  Print(absl::StrCat(
      "Limited by ", stage,
      alone ? "" : absl::StrCat("; the slowest host was ", Printable(report.slowest_host())),
      ".\n"));
}

void PrintTraffic(const v1::Report& report, bool loaded) {
  uint64_t received = 0;
  uint64_t corrupt = 0;
  for (const v1::HostReport& host : report.hosts()) {
    received += host.received_bytes();
    corrupt += host.corrupt_messages();
  }
  uint64_t lent = 0;
  std::vector<std::string> source_peers;
  for (const v1::HostReport& source_peer : report.lenders()) {
    lent += source_peer.sent_bytes();
    source_peers.push_back(Printable(source_peer.worker_id()));
  }
  const auto with_rate = [&](uint64_t bytes) {
    return loaded && bytes > 0 ? ", at " + FormatRate(static_cast<double>(bytes) / report.seconds())
                               : "";
  };
  Print(absl::StrCat("Hosts ", loaded ? "received " : "would receive ", FormatBytes(received),
                     " from peers", with_rate(received), ".\n"));
  if (!source_peers.empty()) {
    Print(absl::StrCat("Resident weights on ", ListSome(source_peers), " gave ", FormatBytes(lent),
                       with_rate(lent), ".\n"));
  }
  if (report.reassigned_blocks() > 0) {
    Print(absl::StrCat(Count(report.reassigned_blocks(), "block"),
                       " moved from a slow or absent sender to another.\n"));
  }
  if (corrupt > 0) {
    Print(absl::StrCat(Count(corrupt, "corrupt message"), " had to be fetched again.\n"));
  }
}

}  // namespace

void PrintJson(const google::protobuf::Message& message) { Print(ToJson(message) + "\n"); }

void PrintReport(const v1::Report& report, const ShardList& shards, bool json) {
  if (json) return PrintReportJson(report, shards);
  bool any = false;
  shards([&](const v1::ShardReport& shard) {
    any = true;
    Print(absl::StrCat(shard.sha256(), "  device ", shard.global_device(), "  ",
                       Printable(shard.name()), "  ", shard.dtype(), " [",
                       absl::StrJoin(shard.shape(), ", "), "]\n"));
  });
  if (any) Print("\n");
  const bool loaded = report.seconds() > 0;
  PrintHosts(report, loaded);
  PrintSummary(report, loaded);
  if (!report.strategy_reason().empty()) Print(Printable(report.strategy_reason()) + "\n");
  if (HasTraffic(report)) PrintTraffic(report, loaded);
  if (!report.resolved_checkpoint().empty()) {
    Print(absl::StrCat("The commit is ", Printable(report.resolved_checkpoint()), "\n"));
  }
  if (!report.verification().empty()) Print(Printable(report.verification()) + "\n");
  if (!report.limited_by().empty()) PrintLimit(report);
  PrintFallbacks(report);
}

void PrintPlan(const v1::Report& report, bool json) {
  for (const std::string& warning : report.warnings()) Warn(warning);
  PrintReport(report, /*shards=*/[](auto) {}, json);
}

}  // namespace weightlift
