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
#include "coordinator/pacer.h"
#include "monitor/log_subject.h"

namespace weightlift {
namespace {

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

absl::Status CoordinatorRuntime::OnConnect(internal::WorkerMessage first) {
  const internal::WorkerState& state = first.state();
  if (state.devices().empty()) return absl::InvalidArgumentError("the worker has no devices");
  const std::string worker = state.id();
  const Member* known = coordinator_.fleet().Find(worker);
  const bool restarted = known != nullptr && known->state.incarnation() != state.incarnation();
  LogOfWorker(worker, absl::StrCat(restarted ? "restarted" : "connected", " with ",
                                   Count(state.devices_size(), "device")));
  OnMessage(worker, std::move(first));
  return absl::OkStatus();
}

void CoordinatorRuntime::OnMessage(const std::string& worker, internal::WorkerMessage message) {
  coordinator_.Receive(worker, std::move(message), SteadyNow());
  NoteNews();
}

void CoordinatorRuntime::OnDisconnect(const std::string& worker) {
  LogOfWorker(worker, "disconnected");
  coordinator_.Disconnect(worker, SteadyNow());
  NoteNews();
}

void CoordinatorRuntime::NoteNews() {
  if (!std::exchange(news_, true)) has_news_.notify_one();
}

void CoordinatorRuntime::Follow(Step step) {
  const std::scoped_lock lock(mutex_);
  steps_.push_back(std::move(step));
  NoteNews();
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

void CoordinatorRuntime::Run(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  Pacer pacer;
  while (!stop.stop_requested()) {
    if (monitor_ != nullptr) monitor_->NoteTurn(MonitorRole::kCoordinator, SteadyNow());
    has_news_.wait_for(lock, stop, absl::ToChronoNanoseconds(Pacer::kTick), [&] { return news_; });
    const absl::Time began = SteadyNow();
    Advance();
    const absl::Duration rest = pacer.RestAfter(SteadyNow() - began);
    if (rest == absl::ZeroDuration()) continue;
    lock.unlock();
    absl::SleepFor(rest);
    lock.lock();
  }
  if (monitor_ != nullptr) monitor_->NoteTurn(MonitorRole::kCoordinator, absl::InfiniteFuture());
}

void CoordinatorRuntime::Advance() {
  news_ = false;
  links_.Send(coordinator_.Advance(SteadyNow()));
  if (sampler_.has_value()) sampler_->Update(SteadyNow());
  LogChanges();
  advanced_.notify_all();
  if (SteadyNow() < started_ + kReturnTime) return;
  if (steps_.size() > steps_taken_)
    NoteNews();  // A first step may ask something of the coordinator.
  std::erase_if(steps_, [&](const Step& step) { return !step(coordinator_, SteadyNow()); });
  steps_taken_ = steps_.size();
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
