// Measures how fast a transport moves large messages from one process to another.
#include <malloc.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <fstream>
#include <mutex>
#include <string>

#include "absl/log/initialize.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/clock.h"
#include "base/status.h"
#include "base/text.h"
#include "base/units.h"
#include "transport/mpi/mpi_transport.h"
#include "transport/socket_transport.h"

namespace weightlift {
namespace {

constexpr const char* kUsage = R"(Usage: throughput receive FILE [OPTION VALUE]...
       throughput send FILE [OPTION VALUE]...
       mpirun -np 2 throughput mpi [OPTION VALUE]...

Sends messages one way, and prints the rate as "1.234 GB/s". The receiver does not read them.
It writes its address to FILE, which the sender waits for and removes. Both end by themselves.

Give both ends the same options, but for --listen:
  --transport KIND  tcp (the default), tls or shm (shared memory, which moves no bytes,
                    so that its receiver reads one in each cache line)
  --listen ADDR     The receiver's IP:PORT; port 0 picks one. Default: 127.0.0.1:0
  --seconds S       How long to send, after a first window that is not timed. Default: 2
  --message SIZE    Default: 4M
  --window N        Messages on their way at once. Default: 8
  --connections N   The most that the link may open. Default: 1
)";

constexpr Label kLast = {std::byte{1}};

struct Settings {
  std::string role;
  std::string file;
  std::string transport = "tcp";
  NetworkAddress listen = {.host = "127.0.0.1"};
  double seconds = 2;
  uint64_t message = 4 * kMiB;
  uint32_t window = 8;
  uint32_t connections = 1;
};

absl::StatusOr<Settings> ParseSettings(std::span<char*> words) {
  Settings settings{.role = words.empty() ? "" : words[0]};
  const size_t first = settings.role == "mpi" ? 1 : 2;
  if ((first == 2 && settings.role != "send" && settings.role != "receive") ||
      words.size() < first || (words.size() - first) % 2 != 0) {
    return absl::InvalidArgumentError("see --help");
  }
  if (first == 2) settings.file = words[1];
  for (size_t i = first; i < words.size(); i += 2) {
    const std::string name = words[i];
    const std::string value = words[i + 1];
    bool ok = true;
    if (name == "--transport") {
      settings.transport = value;
      ok = value == "tcp" || value == "tls" || value == "shm";
    } else if (name == "--listen") {
      WL_ASSIGN_OR_RETURN(settings.listen, NetworkAddress::Parse(value));
    } else if (name == "--message") {
      WL_ASSIGN_OR_RETURN(settings.message, ParseBytes(value));
      ok = settings.message > 0 && settings.message <= kGiB;
    } else if (name == "--window") {
      ok = absl::SimpleAtoi(value, &settings.window) && settings.window > 0;
    } else if (name == "--connections") {
      ok = absl::SimpleAtoi(value, &settings.connections) && settings.connections > 0;
    } else {
      ok = name == "--seconds" && absl::SimpleAtod(value, &settings.seconds);
    }
    if (!ok) return absl::InvalidArgumentError(absl::StrCat("cannot use ", name, " ", value));
  }
  return settings;
}

// One end of the benchmark: the sender, which prints the rate, or the receiver.
class Meter {
 public:
  Meter(Settings settings, Transport& transport, MpiPump* pump)
      : settings_(std::move(settings)), transport_(transport), pump_(pump) {}

  // Calls `on_open` once it can be sent to.
  absl::Status Receive(const std::function<void()>& on_open) {
    std::atomic<bool> ended = false;
    const auto on_arrival = [&](std::unique_ptr<Arrival> arrival) {
      if (settings_.transport == "shm") Touch(*arrival);
      if (arrival->label() != kLast) return;
      ended = true;
      waker_.Wake();
    };
    WL_ASSIGN_OR_RETURN(const auto port, transport_.Open({.message_bytes = settings_.message,
                                                          .inbound_messages = settings_.window,
                                                          .on_arrival = on_arrival},
                                                         fallbacks_));
    on_open();
    while (!ended) Wait();
    if (pump_ != nullptr) pump_->Wait(waker_, absl::ZeroDuration());  // For the last credit.
    return absl::OkStatus();
  }

  absl::Status Send(const std::string& peer) {
    WL_ASSIGN_OR_RETURN(const auto port,
                        transport_.Open({.peers = {peer},
                                         .message_bytes = settings_.message,
                                         .outbound_bytes = settings_.window * settings_.message,
                                         .connections = settings_.connections},
                                        fallbacks_));
    std::ranges::fill(port->outbound_memory(), std::byte{0x5a});
    const std::unique_ptr<PeerLink> link = port->Connect(peer);
    uint64_t sent = 0;
    const auto send = [&](const Label& label) {
      const uint64_t offset = sent++ % settings_.window * settings_.message;
      const std::span<const std::byte> payload =
          port->outbound_memory().subspan(offset, settings_.message);
      link->Send(label, {&payload, 1}, std::bind_front(&Meter::OnDone, this));
    };
    while (sent < settings_.window) send({});
    WL_RETURN_IF_ERROR(AwaitDone(sent));
    const absl::Time start = SteadyNow();
    while (SteadyNow() - start < absl::Seconds(settings_.seconds)) {
      WL_RETURN_IF_ERROR(AwaitDone(sent + 1 - settings_.window));
      send({});
    }
    WL_RETURN_IF_ERROR(AwaitDone(sent));
    const double seconds = absl::ToDoubleSeconds(SteadyNow() - start);
    absl::PrintF("%.3f GB/s\n", (sent - settings_.window) * settings_.message / seconds / 1e9);
    for (const std::string& note : fallbacks_.notes()) absl::FPrintF(stderr, "%s\n", note);
    send(kLast);
    AwaitDone(sent).IgnoreError();  // The receiver may be gone before its last credit is.
    return absl::OkStatus();
  }

 private:
  static void Touch(const Arrival& arrival) {
    for (const std::span<const std::byte> fragment : arrival.payload()) {
      const volatile std::byte* bytes = fragment.data();
      for (size_t at = 0; at < fragment.size(); at += 64) {
        [[maybe_unused]] const std::byte read = bytes[at];
      }
    }
  }

  void Wait() {
    pump_ != nullptr ? pump_->Wait(waker_, absl::Seconds(1)) : waker_.Wait(absl::Seconds(1));
  }

  void OnDone(const absl::Status& status) {
    const std::scoped_lock lock(mutex_);
    ++done_;
    error_.Update(status);
    waker_.Wake();
  }

  absl::Status AwaitDone(uint64_t count) {
    for (;; Wait()) {
      const std::scoped_lock lock(mutex_);
      if (done_ >= count || !error_.ok()) return error_;
    }
  }

  const Settings settings_;
  Transport& transport_;
  MpiPump* const pump_;
  Fallbacks fallbacks_;
  const Waker waker_;
  std::mutex mutex_;
  uint64_t done_ = 0;
  absl::Status error_;
};

absl::Status MeasureMpi(const Settings& settings) {
  WL_ASSIGN_OR_RETURN(const std::unique_ptr<Group> group, JoinGroup());
  if (group->size() != 2) return absl::InvalidArgumentError("run it under mpirun -np 2");
  const std::unique_ptr<MpiPump> pump = MpiPump::Join(*group);
  const std::unique_ptr<Transport> transport = pump->NewTransport();
  Meter meter(settings, *transport, pump.get());
  if (group->rank() == 0) return meter.Send(group->AllGather("")[1]);
  return meter.Receive([&] { group->AllGather(transport->address()); });
}

absl::Status MeasureSockets(const Settings& settings) {
  const bool receives = settings.role == "receive";
  WL_ASSIGN_OR_RETURN(const std::unique_ptr<Transport> transport,
                      NewSocketTransport({.listen = receives ? settings.listen : Settings().listen,
                                          .tls = settings.transport == "tls",
                                          .shared_memory = settings.transport == "shm"}));
  Meter meter(settings, *transport, nullptr);
  if (receives) {
    std::ofstream file(settings.file);
    if (!file) return absl::InvalidArgumentError("cannot write " + settings.file);
    return meter.Receive([&] { file << transport->address() << '\n' << std::flush; });
  }
  for (const absl::Time start = SteadyNow(); SteadyNow() - start < absl::Seconds(30);) {
    std::ifstream file(settings.file);
    if (std::string address; std::getline(file, address) && !file.eof()) {
      std::remove(settings.file.c_str());
      return meter.Send(address);
    }
    absl::SleepFor(absl::Milliseconds(10));
  }
  return absl::DeadlineExceededError("no receiver has written " + settings.file);
}

absl::Status Measure(std::span<char*> words) {
  if (!words.empty() && std::string_view(words[0]) == "--help") {
    std::fputs(kUsage, stdout);
    return absl::OkStatus();
  }
  WL_ASSIGN_OR_RETURN(const Settings settings, ParseSettings(words));
  return settings.role == "mpi" ? MeasureMpi(settings) : MeasureSockets(settings);
}

}  // namespace
}  // namespace weightlift

int main(int argc, char** argv) {
  mallopt(M_ARENA_MAX, 1);  // NOLINT(concurrency-mt-unsafe): as the command does.
  absl::InitializeLog();
  const absl::Status status = weightlift::Measure(std::span(argv, argc).subspan(1));
  if (!status.ok()) absl::FPrintF(stderr, "throughput: %s\n", status.message());
  return status.ok() ? 0 : 1;
}
