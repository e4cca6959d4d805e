#include "coordinator/load/tracer.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/text.h"

namespace weightlift {

Tracer::Tracer(Fleet& fleet, const Timeouts& timeouts, uint64_t load, absl::Time now)
    : fleet_(fleet), timeouts_(timeouts), load_(load), origin_(now) {
  phases_.set_name("coordinator");
  phases_.add_tracks("phases");
}

void Tracer::AddPhase(std::string_view name, absl::Time begin, absl::Time end) {
  v1::Timeline::Span& span = *phases_.add_spans();
  span.set_kind(phases_.kinds_size());
  span.set_begin_ns(absl::ToInt64Nanoseconds(begin - origin_));
  span.set_duration_ns(absl::ToInt64Nanoseconds(std::max(end, begin) - begin));
  phases_.add_kinds(name);
}

void Tracer::WatchClocks() {
  for (const auto& [id, member] : fleet_.members()) {
    const absl::Duration offset =
        member.heard - origin_ - absl::Nanoseconds(member.state.clock_ns());
    absl::Duration& least = offsets_.try_emplace(member.state.incarnation(), offset).first->second;
    least = std::min(least, offset);
  }
}

bool Tracer::Gather(std::span<const Source> sources, absl::Time now) {
  // Time for one repeat of the command, and for the answer to that.
  const absl::Duration timeout = timeouts_.retry + timeouts_.silence;
  bool done = true;
  for (const Source& source : sources) {
    const Member* member = fleet_.FindConnected(source.worker);
    if (member == nullptr || (source.source_peer && member->PeerTransferTo(load_) == nullptr))
      continue;
    const Key key(member->state.incarnation(), source.source_peer);
    Question& question = questions_.try_emplace(key, Question{.first_asked = now}).first->second;
    if (question.answer != nullptr) continue;
    if (now - std::max(question.first_asked, last_answer_) > timeout) continue;
    done = false;
    if (now < question.again) continue;
    question.again = now + timeouts_.retry;
    auto command = std::make_shared<internal::Command>();
    command->set_load(load_);
    command->set_for_peer_transfer(source.source_peer);
    command->mutable_trace();
    fleet_.Send(source.worker, std::move(command));
  }
  return done;
}

void Tracer::Receive(const std::string& worker, const internal::WorkerMessage::Traced& traced,
                     absl::Time now) {
  const Member* member = fleet_.Find(worker);
  if (member == nullptr) return;
  const auto question = questions_.find({member->state.incarnation(), traced.of_peer_transfer()});
  if (question == questions_.end() || question->second.answer != nullptr) return;
  question->second.answer = std::make_shared<v1::Timeline>(traced.timeline());
  last_answer_ = now;
}

std::string Tracer::Close(std::span<const Source> sources) {
  std::vector<std::string> missing;
  for (size_t i = 0; i < sources.size(); ++i) {
    const auto& [worker, source_peer] = sources[i];
    const std::string label = fleet_.LabelOf(worker);
    const std::string name = absl::StrCat(source_peer ? "lender" : absl::StrCat("host ", i),
                                          label.empty() ? "" : absl::StrCat(" (", label, ")"));
    const Member* member = fleet_.Find(worker);
    const uint64_t incarnation = member == nullptr ? 0 : member->state.incarnation();
    std::shared_ptr<v1::Timeline> timeline =
        std::move(questions_[{incarnation, source_peer}].answer);
    if (timeline == nullptr) {
      missing.push_back(name);
      continue;
    }
    timeline->set_name(name);
    for (v1::Timeline::Span& span : *timeline->mutable_spans()) {
      span.set_begin_ns(
          absl::ToInt64Nanoseconds(absl::Nanoseconds(span.begin_ns()) + offsets_[incarnation]));
    }
    gathered_.push_back(std::move(timeline));
  }
  questions_.clear();
  offsets_.clear();
  return missing.empty()
             ? ""
             : absl::StrCat("the trace lacks ", ListSome(missing), ", which did not answer");
}

void Tracer::Discard() {
  questions_.clear();
  offsets_.clear();
  gathered_.clear();
}

Timelines Tracer::timelines() const {
  Timelines all = {std::make_shared<const v1::Timeline>(phases_)};
  all.insert(all.end(), gathered_.begin(), gathered_.end());
  return all;
}

}  // namespace weightlift
