#include "coordinator/server/coordinator_runtime.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/status.h"
#include "base/text.h"
#include "coordinator/load/model_view.h"
#include "coordinator/load/requests.h"
#include "monitor/log_subject.h"

namespace weightlift {
namespace {

constexpr std::chrono::milliseconds kTick(50);
// In a large fleet there is always news, and a pass over it takes long. So after a pass the
// runtime's thread rests for this many times as long, up to a tick.
constexpr int kRestPerPass = 9;
constexpr std::chrono::milliseconds kShortestRest(1);
// Workers dial five times a second.
constexpr absl::Duration kReturnTime = absl::Milliseconds(600);

}  // namespace

CoordinatorRuntime::CoordinatorRuntime(Timeouts timeouts, Log log, Monitor* monitor)
    : log_(std::move(log)),
      monitor_(monitor),
      started_(SteadyNow()),
      coordinator_(timeouts, absl::ToUnixNanos(started_)),
      sampler_(monitor == nullptr ? std::nullopt
                                   : std::optional(MetricsSampler(coordinator_, *monitor))),
      thread_([this](const std::stop_token& stop) { Run(stop); }) {}

absl::StatusOr<std::shared_ptr<CoordinatorRuntime::Link>> CoordinatorRuntime::Connect(
    internal::WorkerMessage first) {
  const internal::WorkerState& state = first.state();
  WL_RETURN_IF_ERROR(CheckName("worker id", state.id()));
  if (state.devices().empty()) return absl::InvalidArgumentError("the worker has no devices");
  auto link = std::make_shared<Link>(state.id(), state.incarnation());

  const std::scoped_lock lock(mutex_);
  std::shared_ptr<Link>& held = links_[link->worker];
  if (held != nullptr) {
    if (held->incarnation != link->incarnation) {
      return absl::AlreadyExistsError(
          absl::StrCat("another process is already connected as worker ", link->worker,
                       "; give each its own --worker-id"));
    }
    held->Close();
  }
  held = link;
  const Member* known = coordinator_.fleet().Find(link->worker);
  const bool restarted = known != nullptr && known->state.incarnation() != link->incarnation;
  LogOfWorker(link->worker, absl::StrCat(restarted ? "restarted" : "connected", " with ",
                                         Count(state.devices_size(), "device")));
  coordinator_.Receive(link->worker, std::move(first), SteadyNow());
  NoteNews();
  return link;
}

void CoordinatorRuntime::Receive(const Link& link, internal::WorkerMessage message) {
  const std::scoped_lock lock(mutex_);
  if (link.closed) return;
  coordinator_.Receive(link.worker, std::move(message), SteadyNow());
  NoteNews();
}

void CoordinatorRuntime::NoteNews() {
  if (!std::exchange(news_, true)) has_news_.notify_one();
}

std::shared_ptr<const std::string> CoordinatorRuntime::NextCommand(Link& link) {
  std::unique_lock lock(mutex_);
  link.changed.wait(lock, [&] { return link.closed || !link.commands.empty(); });
  if (link.closed) return nullptr;
  std::shared_ptr<const std::string> command = std::move(link.commands.front().encoded);
  link.commands.pop_front();
  return command;
}

void CoordinatorRuntime::Close(Link& link) {
  const std::scoped_lock lock(mutex_);
  if (link.closed) return;
  link.Close();
  links_.erase(link.worker);
  LogOfWorker(link.worker, "disconnected");
  coordinator_.Disconnect(link.worker, SteadyNow());
  NoteNews();
}

void CoordinatorRuntime::Evict(const std::string& worker) {
  std::unique_lock lock(mutex_);
  const auto held = links_.find(worker);
  if (held == links_.end()) return;
  const std::shared_ptr<Link> link = held->second;
  lock.unlock();
  Close(*link);
}

void CoordinatorRuntime::CloseAll() {
  const std::scoped_lock lock(mutex_);
  for (const auto& [worker, link] : std::exchange(links_, {})) link->Close();
}

void CoordinatorRuntime::Look(absl::FunctionRef<void(const Coordinator&)> look) {
  const std::scoped_lock lock(mutex_);
  look(coordinator_);
}

void CoordinatorRuntime::Act(absl::FunctionRef<void(Coordinator&, absl::Time)> action) {
  const std::scoped_lock lock(mutex_);
  action(coordinator_, SteadyNow());
  Advance();
}

bool CoordinatorRuntime::Await(absl::Duration timeout,
                               absl::FunctionRef<bool(const Coordinator&)> look) {
  std::unique_lock lock(mutex_);
  return advanced_.wait_for(lock, absl::ToChronoNanoseconds(timeout),
                            [&] { return look(coordinator_); });
}

void CoordinatorRuntime::AwaitReturningWorkers() const {
  absl::SleepFor(started_ + kReturnTime - SteadyNow());
}

void CoordinatorRuntime::Run(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  std::chrono::nanoseconds last_pass(0);
  while (!stop.stop_requested()) {
    if (monitor_ != nullptr) monitor_->NoteTurn(MonitorRole::kCoordinator, SteadyNow());
    has_news_.wait_for(lock, stop, kTick, [&] { return news_; });
    const auto began = std::chrono::steady_clock::now();
    Advance();
    const std::chrono::nanoseconds pass = std::chrono::steady_clock::now() - began;
    // The shorter of the last two passes, since one that has planned a load says nothing of the
    // next.
    const auto rest = kRestPerPass * std::min(pass, std::exchange(last_pass, pass));
    if (rest < kShortestRest) continue;
    lock.unlock();
    std::this_thread::sleep_for(std::min<std::chrono::nanoseconds>(rest, kTick));
    lock.lock();
  }
  if (monitor_ != nullptr) monitor_->NoteTurn(MonitorRole::kCoordinator, absl::InfiniteFuture());
}

void CoordinatorRuntime::Advance() {
  news_ = false;
  std::map<const internal::Command*, std::shared_ptr<const std::string>> encodings;
  for (const Outgoing& out : coordinator_.Advance(SteadyNow())) {
    const auto link = links_.find(out.worker);
    if (link == links_.end()) continue;
    auto& commands = link->second->commands;
    // Repeats do not pile up behind a worker that has stopped reading.
    if (std::ranges::find(commands, out.command, &Dispatch::command) != commands.end()) continue;
    std::shared_ptr<const std::string>& encoded = encodings[out.command.get()];
    if (encoded == nullptr) {
      encoded = std::make_shared<const std::string>(out.command->SerializeAsString());
    }
    commands.push_back({out.command, encoded});
    link->second->changed.notify_all();
  }
  if (sampler_.has_value()) sampler_->Update(SteadyNow());
  LogChanges();
  advanced_.notify_all();
}

void CoordinatorRuntime::LogOfWorker(std::string_view worker, std::string_view event) const {
  const LogSubject subject({.worker = worker});
  log_(absl::StrCat("worker ", worker, " ", event));
}

void CoordinatorRuntime::LogChanges() {
  const Registry& registry = coordinator_.registry();
  std::erase_if(logged_,
                [&](const auto& logged) { return registry.Find(logged.first) == nullptr; });
  for (const auto& [id, entry] : registry.all()) {
    if (entry->name().empty() || entry->same_as != nullptr) continue;
    const v1::Model::State state = StateOf(entry->load, coordinator_.fleet());
    if (std::exchange(logged_[id], state) == state) continue;
    if (state == v1::Model::CHECKING || state == v1::Model::COMMITTING ||
        state == v1::Model::RELEASING) {
      continue;
    }
    const v1::Model model = ViewOf(*entry, coordinator_.fleet());
    const std::string& why = model.has_error() ? model.error().message() : model.detail();
    const std::string version =
        model.version() == 0 ? "" : absl::StrCat(" version ", model.version());
    const std::string word = absl::AsciiStrToLower(v1::Model::State_Name(state));
    const LogSubject subject({.name = model.name(), .version = model.version()});
    log_(absl::StrCat(model.name(), version, ": ", why.starts_with(word) ? "" : word,
                      why.empty() || why.starts_with(word) ? "" : ": ", why));
  }
}

}  // namespace weightlift
