#include "python/engine/fill_job.h"

#include <future>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/clock.h"
#include "base/status.h"
#include "coordinator/coordinator.h"
#include "coordinator/load/model_view.h"
#include "job/grpc/job_server.h"
#include "loader/device/device_spec.h"
#include "loader/request/request.h"
#include "loader/storage/address.h"
#include "loader/storage/registry.h"
#include "transport/grpc/tls_identity.h"
#include "transport/peer_address.h"
#include "transport/socket_transport.h"
#include "worker/link/link.h"

namespace weightlift {
namespace {

absl::StatusOr<Destinations> DestinationsOf(const internal::Boxes& boxes,
                                            std::span<const Address> addresses, size_t devices) {
  Destinations destinations;
  for (const internal::Boxes::Kind& kind : boxes.kinds()) {
    for (const std::string& name : kind.names()) {
      if (addresses.size() < devices) return absl::InvalidArgumentError("too few addresses");
      const std::span<const Address> own = addresses.first(devices);
      destinations[name].assign(own.begin(), own.end());
      addresses = addresses.subspan(devices);
    }
  }
  return destinations;
}

// With the coordinator and its one worker on this thread.
absl::StatusOr<v1::Report> ConductAlone(Worker& worker, const Waker& waker,
                                        const v1::LoadRequest& request, internal::Boxes boxes,
                                        const std::stop_token& stop) {
  const std::stop_callback on_stop(stop, [&] { waker.Wake(); });
  Coordinator coordinator({.release = {}, .news = {}}, /*first_id=*/1);
  WL_ASSIGN_OR_RETURN(const Coordinator::Ticket ticket,
                      coordinator.SubmitBoxes(request, std::move(boxes), SteadyNow()));
  const Load& load = ticket->load;
  while (!stop.stop_requested()) {
    for (internal::WorkerMessage& message : worker.Collect(SteadyNow())) {
      coordinator.Receive(request.workers(0), std::move(message), SteadyNow());
    }
    const std::vector<Outgoing> commands = coordinator.Advance(SteadyNow());
    for (const Outgoing& out : commands) worker.Handle(out.command);
    if (load.phase() >= Load::Phase::kResident) {
      WL_RETURN_IF_ERROR(ResultOf(ViewOf(*ticket, coordinator.fleet())));
      return load.report();
    }
    if (commands.empty()) waker.Wait(Worker::kPollInterval);
  }
  return absl::CancelledError("interrupted");
}

class Job final : public FillJob {
 public:
  explicit Job(Options options) : options_(std::move(options)) {}

  absl::Status Start() {
    for (const DeviceInfo& info : options_.devices) {
      WL_ASSIGN_OR_RETURN(devices_.emplace_back(), OpenDevice(info));
    }
    if (options_.ranks == 1) return absl::OkStatus();
    const NetworkAddress own{.host = options_.ip};
    WL_ASSIGN_OR_RETURN(transport_,
                        NewSocketTransport({.landmark = own, .listen = own, .tls = options_.tls}));
    if (options_.tls) {
      WL_ASSIGN_OR_RETURN(identity_, TlsIdentity::New());
      introduction_ = PinOf(identity_.certificate);
    } else if (options_.rank == 0) {
      introduction_ = NewSecret();
    }
    if (options_.rank > 0) return absl::OkStatus();
    WL_ASSIGN_OR_RETURN(server_, JobServer::Start({.address = own,
                                                   .tls = options_.tls,
                                                   .certificate = identity_.certificate,
                                                   .key = identity_.key,
                                                   .token = options_.tls ? "" : introduction_,
                                                   .pins_clients = options_.tls}));
    introduction_ = absl::StrCat(server_->address().ToString(), " ", introduction_);
    return absl::OkStatus();
  }

  std::string introduction() const override { return introduction_; }

  absl::StatusOr<std::string> Run(const Order& order, const std::stop_token& stop) override {
    // It goes when this returns, however early, so that no other rank is left waiting.
    const std::unique_ptr<JobServer> server = std::move(server_);
    v1::LoadRequest request;
    request.set_name("weights");
    WL_ASSIGN_OR_RETURN(*request.mutable_spec(), FromJson<v1::LoadSpec>(order.spec));
    storage_ = order.scanned ? order.scanned->storage : NewAnyStorage(request.spec().checkpoint());
    request.mutable_spec()->set_checkpoint(WithoutSecrets(request.spec().checkpoint()));
    for (uint32_t rank = 0; rank < options_.ranks; ++rank) request.add_workers(absl::StrCat(rank));
    WL_ASSIGN_OR_RETURN(internal::Boxes boxes, FromJson<internal::Boxes>(order.boxes));

    const Waker waker;
    Worker::Options options{.host = {.worker_id = absl::StrCat(options_.rank),
                                     .storage = storage_.get(),
                                     .own_checkpoint = request.spec().checkpoint(),
                                     .transport = transport_.get()},
                            .label = options_.label,
                            .wake = [&waker] { waker.Wake(); }};
    for (const std::unique_ptr<Device>& device : devices_) {
      options.host.devices.push_back(device.get());
    }
    WL_ASSIGN_OR_RETURN(options.host.destinations,
                        DestinationsOf(boxes, order.addresses, devices_.size()));
    options.host.earlier_scan = absl::NotFoundError("this rank did not find the checkpoint");
    if (order.scanned) options.host.earlier_scan = order.scanned->scan;
    Worker worker(std::move(options));

    absl::StatusOr<v1::Report> report;
    if (options_.ranks == 1) {
      report = ConductAlone(worker, waker, request, std::move(boxes), stop);
    } else if (server == nullptr) {
      WL_RETURN_IF_ERROR(Join(worker, waker, order.introductions, stop));
      return "";
    } else {
      const std::vector<std::string> words = absl::StrSplit(order.introductions, ' ');
      server->Admit({words.begin() + 1, words.end()});
      auto conducted = std::async(std::launch::async,
                                  [&] { return server->Conduct(request, std::move(boxes), stop); });
      const absl::Status joined = Join(worker, waker, order.introductions, stop);
      report = conducted.get();
      if (absl::IsDeadlineExceeded(report.status())) WL_RETURN_IF_ERROR(joined);
    }
    WL_RETURN_IF_ERROR(report.status());
    report->clear_name();
    report->clear_version();
    return ToJson(*report);
  }

 private:
  absl::Status Join(Worker& worker, const Waker& waker, std::string_view introductions,
                    const std::stop_token& stop) const {
    const std::pair<std::string, std::string> parts = absl::StrSplit(introductions, ' ');
    Endpoint rank_zero{
        .tls = options_.tls, .certificate = identity_.certificate, .key = identity_.key};
    WL_ASSIGN_OR_RETURN(rank_zero.address, NetworkAddress::Parse(parts.first));
    (options_.tls ? rank_zero.pin : rank_zero.token) = parts.second;
    absl::Status served = ServeOnce(worker, waker, rank_zero, stop);
    if (served.ok() || stop.stop_requested()) return served;
    return absl::UnavailableError(
        absl::StrCat("cannot reach rank 0 at ", parts.first, " (", served.message(),
                     "); name the network interface in WEIGHTLIFT_IFNAME"));
  }

  const Options options_;
  TlsIdentity identity_;  // Empty without TLS.
  std::string introduction_;
  std::shared_ptr<Storage> storage_;
  std::vector<std::unique_ptr<Device>> devices_;
  std::unique_ptr<Transport> transport_;
  std::unique_ptr<JobServer> server_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<FillJob>> FillJob::Open(Options options) {
  if (options.devices.empty() || options.rank >= options.ranks) {
    return absl::InvalidArgumentError("a job needs a device, and a rank that is among its ranks");
  }
  auto job = std::make_unique<Job>(std::move(options));
  WL_RETURN_IF_ERROR(job->Start());
  return job;
}

}  // namespace weightlift
