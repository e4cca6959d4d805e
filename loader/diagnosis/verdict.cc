#include "loader/diagnosis/verdict.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/log/check.h"

namespace weightlift {
namespace {

constexpr std::string_view kNetwork = "network";
// Where one link is all there is to go by, its sender is named.
constexpr double kRecipientsPartOfLink = 0.9;

double OwnSeconds(const v1::StageSeconds& seconds) {
  return seconds.storage() + seconds.network() + seconds.cpu() + seconds.device_copy();
}

std::string_view LargestStage(const v1::StageSeconds& seconds) {
  using Named = std::pair<std::string_view, double>;
  const std::array<Named, 4> stages = {{{"cpu", seconds.cpu()},
                                        {"storage", seconds.storage()},
                                        {kNetwork, seconds.network()},
                                        {"device_copy", seconds.device_copy()}}};
  return std::ranges::max_element(stages, {}, &Named::second)->first;
}

double Fraction(double part, double whole) {
  return whole > 0 && part > 0 ? std::min(part / whole, 1.0) : 0;
}

// The share of a message's flight time that is the recipient's fault: the message lay there, or
// could not come in because others did.
double RecipientsFault(const internal::StageTimes::Recipient& link,
                       const internal::StageTimes& recipient, double recipients_seconds) {
  return std::max(Fraction(recipient.mean_hold_seconds(), link.mean_flight_seconds()),
                  Fraction(recipient.full_seconds(), recipients_seconds));
}

// The sender's time that is due to the network. Adds each link's part to both of its ends.
double NetworkSeconds(size_t sender, std::span<const internal::StageTimes> all_stage_times,
                      const v1::Report& report, std::vector<double>& link_seconds) {
  const internal::StageTimes& stage_times = all_stage_times[sender];
  double waited = 0;
  for (const auto& link : stage_times.recipients()) waited += link.waited_seconds();
  double network = waited > 0 ? 0 : stage_times.sending_seconds();
  for (const auto& link : stage_times.recipients()) {
    if (std::cmp_greater_equal(link.host(), report.hosts_size())) continue;
    const double fault = RecipientsFault(link, all_stage_times[link.host()],
                                         report.hosts(static_cast<int>(link.host())).seconds());
    const double seconds =
        stage_times.sending_seconds() * Fraction(link.waited_seconds(), waited) * (1 - fault);
    network += seconds;
    link_seconds[link.host()] += seconds * kRecipientsPartOfLink;
  }
  link_seconds[sender] += network;
  return network;
}

}  // namespace

void Diagnose(std::span<const internal::StageTimes> all_stage_times, v1::Report& report) {
  std::vector<v1::HostReport*> hosts;
  hosts.reserve(all_stage_times.size());
  for (v1::HostReport& host : *report.mutable_hosts()) hosts.push_back(&host);
  for (v1::HostReport& source_peer : *report.mutable_lenders()) hosts.push_back(&source_peer);
  CHECK_EQ(hosts.size(), all_stage_times.size());
  if (hosts.empty()) return;

  std::vector<double> own(hosts.size());
  std::vector<double> link_seconds(hosts.size());
  for (size_t i = 0; i < hosts.size(); ++i) {
    v1::StageSeconds& seconds = *hosts[i]->mutable_stage_seconds();
    seconds.set_storage(all_stage_times[i].storage_seconds());
    seconds.set_network(NetworkSeconds(i, all_stage_times, report, link_seconds));
    seconds.set_cpu(all_stage_times[i].cpu_seconds());
    seconds.set_device_copy(all_stage_times[i].device_copy_seconds());
    own[i] = OwnSeconds(seconds);
    if (report.strategy() != "exchange") continue;
    seconds.set_other_hosts(std::max({0.0, hosts[i]->seconds() - own[i],
                                      all_stage_times[i].sending_seconds() - seconds.network()}));
  }

  const auto largest = [&](const std::vector<double>& seconds) {
    return hosts[std::ranges::max_element(seconds) - seconds.begin()];
  };
  report.set_limited_by(LargestStage(largest(own)->stage_seconds()));
  report.set_slowest_host(
      largest(report.limited_by() == kNetwork ? link_seconds : own)->worker_id());
  for (size_t i = 0; i < hosts.size(); ++i) {
    const v1::StageSeconds& seconds = hosts[i]->stage_seconds();
    hosts[i]->set_limited_by(seconds.other_hosts() > own[i] ? report.limited_by()
                                                            : LargestStage(seconds));
  }
}

}  // namespace weightlift
