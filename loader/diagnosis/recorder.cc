#include "loader/diagnosis/recorder.h"

#include <numeric>
#include <utility>

#include "weightlift/internal/exchange.pb.h"

namespace weightlift {
namespace {

Instant Now() { return std::chrono::steady_clock::now(); }

double SecondsOf(Instant::duration duration) {
  return std::chrono::duration<double>(duration).count();
}

template <typename Array, typename Enum>
auto& At(Array& array, Enum index) {
  return array[static_cast<size_t>(index)];
}

}  // namespace

void Recorder::KeepSpans(size_t max_spans) {
  const std::scoped_lock lock(mutex_);
  if (!log_.has_value()) log_.emplace(max_spans);
  tracing_ = true;
}

std::shared_ptr<void> Recorder::Backlog(ThreadRole thread_role) {
  Count(thread_role, 1);
  return {this, [self = shared_from_this(), thread_role](void*) { self->Count(thread_role, -1); }};
}

void Recorder::Note(std::string_view queue, std::string_view kind, Instant begin, uint64_t bytes,
                    std::optional<uint32_t> to_host) {
  if (!tracing_) return;
  const Instant end = Now();
  const std::scoped_lock lock(mutex_);
  log_->Add({log_->TrackNamed(queue), kind, begin, end, bytes, to_host});
}

void Recorder::Count(ThreadRole thread_role, int change) {
  const std::scoped_lock lock(mutex_);
  const Instant now = Now();
  shares_ = SharesUntil(now);
  counted_ = now;
  At(on_hand_, thread_role) += change;
}

Recorder::ByThreadRole Recorder::SharesUntil(Instant now) const {
  ByThreadRole shares = shares_;
  const double elapsed = SecondsOf(now - counted_);
  if (At(on_hand_, ThreadRole::kSetup) > 0) {
    At(shares, ThreadRole::kSetup) += elapsed;
  } else if (const int all = std::reduce(on_hand_.begin(), on_hand_.end()); all > 0) {
    for (size_t thread_role = 0; thread_role < kThreadRoles; ++thread_role)
      shares[thread_role] += elapsed * on_hand_[thread_role] / all;
  }
  return shares;
}

void Recorder::Report(internal::StageTimes& stage_times) const {
  const std::scoped_lock lock(mutex_);
  const Instant now = Now();
  std::array<ByCost, kThreadRoles> spent = of_ended_tracks_;
  for (const Track* track : tracks_) track->AddTo(At(spent, track->thread_role_), now);
  const ByThreadRole shares = SharesUntil(now);
  ByCost seconds{};
  At(seconds, Cost::kSending) = At(shares, ThreadRole::kSending);  // It has no threads.
  for (size_t thread_role = 0; thread_role < kThreadRoles; ++thread_role) {
    At(spent[thread_role], Cost::kNothing) = 0;
    const double busy = std::reduce(spent[thread_role].begin(), spent[thread_role].end());
    for (size_t cost = 0; cost < seconds.size() && busy > 0; ++cost) {
      seconds[cost] += shares[thread_role] * spent[thread_role][cost] / busy;
    }
  }
  stage_times.set_storage_seconds(At(seconds, Cost::kStorage));
  stage_times.set_sending_seconds(At(seconds, Cost::kSending));
  stage_times.set_cpu_seconds(At(seconds, Cost::kCpu));
  stage_times.set_device_copy_seconds(At(seconds, Cost::kDeviceCopy));
}

void Recorder::Export(v1::Timeline& timeline) const {
  std::unique_lock lock(mutex_);
  if (!log_.has_value()) return;
  SpanLog log = *log_;
  for (const Track* track : tracks_) {
    const std::scoped_lock still(track->mutex_);
    if (track->activity_ == nullptr || track->activity_->cost == Cost::kNothing) continue;
    log.Add({log.TrackNamed(track->name_), track->activity_->name, track->since_, Now()});
  }
  lock.unlock();
  log.Export(timeline);
}

Track::Track(std::shared_ptr<Recorder> recorder, ThreadRole thread_role, std::string name)
    : recorder_(std::move(recorder)),
      thread_role_(thread_role),
      name_(std::move(name)),
      queue_name_(name_ + " queue") {
  {
    const std::scoped_lock lock(recorder_->mutex_);
    recorder_->tracks_.push_back(this);
  }
  recorder_->Count(thread_role_, 1);
}

Track::~Track() {
  recorder_->Count(thread_role_, -1);
  const std::scoped_lock lock(recorder_->mutex_);
  AddTo(At(recorder_->of_ended_tracks_, thread_role_), Now());
  std::erase(recorder_->tracks_, this);
}

void Track::Note(std::string_view kind, Instant begin, uint64_t bytes) {
  recorder_->Note(queue_name_, kind, begin, bytes);
}

bool Track::Begin(const Activity& activity, uint64_t bytes) {
  if (activity_ != nullptr) return false;
  if (activity.cost == Cost::kNothing) recorder_->Count(thread_role_, -1);
  const Instant now = Now();
  if (activity.cost == Cost::kStorage) gauge_.Begin(&activity, now);
  const std::scoped_lock lock(mutex_);
  At(seconds_, Cost::kCpu) += SecondsOf(now - std::exchange(since_, now));
  activity_ = &activity;
  bytes_ = bytes;
  return true;
}

void Track::End() {
  const Activity& activity = *activity_;
  const Instant begin = since_;
  const Instant now = Now();
  const Instant::duration due =
      activity.cost == Cost::kStorage ? gauge_.End(now - begin) : now - begin;
  {
    const std::scoped_lock lock(mutex_);
    At(seconds_, activity.cost) += SecondsOf(due);
    At(seconds_, Cost::kCpu) += SecondsOf(now - begin - due);
    activity_ = nullptr;
    since_ = now;
  }
  if (activity.cost == Cost::kNothing) recorder_->Count(thread_role_, 1);
  recorder_->Note(name_, activity.name, begin, bytes_);
}

void Track::AddTo(Recorder::ByCost& seconds, Instant now) const {
  const std::scoped_lock lock(mutex_);
  for (size_t cost = 0; cost < seconds.size(); ++cost) seconds[cost] += seconds_[cost];
  if (now > since_) {
    At(seconds, activity_ == nullptr ? Cost::kCpu : activity_->cost) += SecondsOf(now - since_);
  }
}

}  // namespace weightlift
