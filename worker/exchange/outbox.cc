#include "worker/exchange/outbox.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "base/totals.h"
#include "worker/exchange/checksum.h"

namespace weightlift {
namespace {

constexpr int kAttempts = 3;
constexpr std::chrono::milliseconds kRest(50);
// A failure that took this long is not tried again, since all the while staging is held up.
constexpr std::chrono::seconds kSlowFailure(4);
// A message that takes this much more than twice the quickest has waited behind others.
constexpr std::chrono::milliseconds kQueueing(20);
// Every state that a worker reports lists recipients, so it cannot list all those of a large job.
constexpr size_t kReportedRecipients = 8;

}  // namespace

void Outbox::WorkQueue::Add(std::function<void()> work) {
  const std::scoped_lock lock(mutex);
  list.push_back(std::move(work));
  added.notify_one();
}

Outbox::Outbox(Port& port, Options options, Fallbacks& fallbacks)
    : port_(port),
      options_(std::move(options)),
      fallbacks_(fallbacks),
      shares_memory_(options_.hosts),
      recipients_(options_.hosts),
      turn_(options_.first_host),
      thread_([this](const std::stop_token& stop) { Run(stop); }) {}

void Outbox::SetAddresses(std::vector<std::string> addresses) {
  addresses.resize(options_.hosts);
  work_queue_->Add([this, addresses = std::move(addresses)] {
    for (uint32_t host = 0; host < addresses.size(); ++host) Readdress(host, addresses[host]);
  });
}

void Outbox::Post(uint32_t host, OutgoingMessage message) {
  message.posted = Clock::now();
  work_queue_->Add(
      [this, host, message = std::move(message)]() mutable { Enqueue(host, std::move(message)); });
}

void Outbox::Withdraw(uint64_t before_task) {
  work_queue_->Add([this, before_task] {
    withdrawn_before_ = before_task;
    for (Recipient& recipient : recipients_) {
      std::erase_if(recipient.queue,
                    [&](const OutgoingMessage& one) { return one.task < before_task; });
    }
  });
}

void Outbox::Report(internal::ExchangeState& state) const {
  using Seconds = std::chrono::duration<double>;
  std::unique_lock lock(waits_mutex_);
  state.mutable_counts()->set_sent_bytes(sent_bytes_);
  internal::ExchangeState::Rates& rates = *state.mutable_rates();
  rates.set_delivered_bytes(ended_bytes_);
  rates.set_bytes_in_flight(sent_bytes_ - ended_bytes_);
  rates.set_sending_seconds(
      Seconds(sending_ + (sent_bytes_ > ended_bytes_ ? Clock::now() - counted_ : Clock::duration()))
          .count());
  std::vector<std::pair<uint32_t, Waits>> longest(std::min(waits_.size(), kReportedRecipients));
  const auto waited = [](const auto& entry) { return entry.second.since_posted; };
  std::ranges::partial_sort_copy(waits_, longest, std::greater(), waited, waited);
  lock.unlock();
  for (const auto& [host, waits] : longest) {
    internal::StageTimes::Recipient& recipient = *state.mutable_stage_times()->add_recipients();
    recipient.set_host(host);
    recipient.set_waited_seconds(Seconds(waits.since_posted).count());
    recipient.set_mean_flight_seconds(Seconds(waits.in_flight / waits.messages).count());
  }
}

void Outbox::EndSpans() {
  const std::scoped_lock lock(waits_mutex_);
  for (const auto& [flight, span] : std::exchange(open_spans_, {})) {
    options_.recorder->Note("outbox", "send", span.sent, span.bytes, span.host);
  }
}

void Outbox::Measure(uint64_t flight, uint32_t host, const OutgoingMessage& message,
                     Clock::time_point sent) {
  const Clock::time_point now = Clock::now();
  const std::scoped_lock lock(waits_mutex_);
  if (open_spans_.erase(flight) > 0) {
    options_.recorder->Note("outbox", "send", sent, BytesOf(message.payload), host);
  }
  sending_ += now - std::exchange(counted_, now);
  ended_bytes_ += BytesOf(message.payload);
  Waits& waits = waits_[host];
  waits.since_posted += now - message.posted;
  waits.in_flight += now - sent;
  ++waits.messages;
}

void Outbox::Run(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    Clock::time_point until = Clock::now() + std::chrono::hours(1);
    for (const auto& [host, time] : resting_) until = std::min(until, time);
    std::unique_lock lock(work_queue_->mutex);
    work_queue_->added.wait_until(lock, stop, until, [&] { return !work_queue_->list.empty(); });
    const std::vector<std::function<void()>> work_queue = std::exchange(work_queue_->list, {});
    lock.unlock();
    for (const std::function<void()>& work : work_queue) work();
    std::erase_if(resting_, [](const auto& rest) { return rest.second <= Clock::now(); });
    for (const uint32_t host : linked_) Push(host);
    Rotate();
  }
}

void Outbox::Readdress(uint32_t host, std::string address) {
  Recipient& recipient = recipients_[host];
  if (recipient.address == address) return;
  Abandon(host);
  recipient.address = std::move(address);
  recipient.given_up = false;
}

void Outbox::Enqueue(uint32_t host, OutgoingMessage message) {
  Recipient& recipient = recipients_[host];
  if (message.task > 0 && message.task < withdrawn_before_) return;
  if (message.repairs && message.task > recipient.repair) {
    recipient.repair = message.task;
    recipient.given_up = false;
  }
  if (recipient.address.empty() || recipient.given_up) return;
  recipient.queue.push_back(std::move(message));
  if (recipient.link == nullptr) waiting_.insert(host);
}

void Outbox::OnSendDone(uint64_t flight, const absl::Status& status) {
  auto [host, link_number, sent, message] = std::move(flights_.extract(flight).mapped());
  Recipient& recipient = recipients_[host];
  Measure(flight, host, message, sent);
  const bool abandoned = message.receipt == nullptr;
  if (link_number == recipient.link_number) {
    recipient.window_bytes -= BytesOf(message.payload);
    --recipient.window_messages;
    if (status.ok()) {
      recipient.failures = 0;
      Resize(recipient, BytesOf(message.payload), Clock::now() - sent);
    } else {
      Fail(host, status, Clock::now() - sent);
    }
  }
  if (!status.ok() && !abandoned) Enqueue(host, std::move(message));
}

// What is on its way cannot be called back, so a slow link is given little of it.
void Outbox::Resize(Recipient& recipient, uint64_t bytes, Clock::duration took) const {
  recipient.quickest = std::min(recipient.quickest, took);
  uint64_t& extra = recipient.extra_window_bytes;
  extra = took < 2 * recipient.quickest + kQueueing
              ? std::min(extra + bytes, options_.window_bytes - options_.least_window_bytes)
              : extra - std::min(extra, bytes);
}

void Outbox::Fail(uint32_t host, const absl::Status& status, Clock::duration waited) {
  Recipient& recipient = recipients_[host];
  if (++recipient.failures < kAttempts && waited < kSlowFailure) {
    Unlink(host);
    resting_[host] = Clock::now() + recipient.failures * kRest;
    return;
  }
  Abandon(host);
  recipient.given_up = true;
  options_.on_give_up(host);
  fallbacks_.Add(absl::StrCat("sending to host ", host, " failed (", Printable(status.message()),
                              "); it gets those bytes another way"));
}

void Outbox::Unlink(uint32_t host) {
  Recipient& recipient = recipients_[host];
  recipient.link.reset();
  ++recipient.link_number;
  recipient.window_bytes = recipient.window_messages = 0;
  linked_.erase(host);
  if (!recipient.queue.empty()) waiting_.insert(host);
}

void Outbox::Abandon(uint32_t host) {
  recipients_[host].queue.clear();
  recipients_[host].failures = 0;
  Unlink(host);
  waiting_.erase(host);
  resting_.erase(host);
  for (Flight& flight : std::views::values(flights_)) {
    if (flight.host == host) flight.message.receipt = nullptr;
  }
}

// No host waits for ever: its messages hold staging slots, so reading stops and the links run dry.
void Outbox::Rotate() {
  const auto is_idle = [&](uint32_t host) { return recipients_[host].window_messages == 0; };
  for (size_t left = waiting_.size(); left > 0; --left) {
    const auto next = waiting_.lower_bound(turn_);
    const uint32_t host = next == waiting_.end() ? *waiting_.begin() : *next;
    if (!resting_.contains(host)) {
      if (linked_.size() >= options_.max_links) {
        const auto idle = std::ranges::find_if(linked_, is_idle);
        if (idle == linked_.end()) return;
        Unlink(*idle);
      }
      recipients_[host].link = port_.Connect(recipients_[host].address);
      shares_memory_[host] = recipients_[host].link->shares_memory();
      waiting_.erase(host);
      linked_.insert(host);
      Push(host);
    }
    turn_ = host + 1;
  }
}

void Outbox::Push(uint32_t host) {
  Recipient& recipient = recipients_[host];
  for (; !recipient.queue.empty(); recipient.queue.pop_front()) {
    const uint64_t bytes = BytesOf(recipient.queue.front().payload);
    if (recipient.window_messages > 0 &&
        (recipient.window_messages >= options_.window_messages ||
         recipient.window_bytes + bytes >
             options_.least_window_bytes + recipient.extra_window_bytes)) {
      return;
    }
    recipient.window_bytes += bytes;
    ++recipient.window_messages;
    const uint64_t number = ++last_flight_;
    {
      const std::scoped_lock lock(waits_mutex_);
      open_spans_[number] = {host, Clock::now(), bytes};
      if (sent_bytes_ == ended_bytes_) counted_ = Clock::now();
      sent_bytes_ += bytes;
    }
    Totals().sent_bytes += bytes;
    Flight& flight = flights_[number] = {host, recipient.link_number, Clock::now(),
                                         std::move(recipient.queue.front())};
    OutgoingMessage& message = flight.message;
    if (!message.checksum.has_value() && !recipient.link->shares_memory()) {
      message.checksum = ChecksumOf(message.payload);
    }
    recipient.link->Send(EncodeChunkHeader(message.header, message.checksum.value_or(0)),
                         message.payload,
                         [this, work_queue = work_queue_, number](const absl::Status& status) {
                           work_queue->Add([this, number, status] { OnSendDone(number, status); });
                         });
  }
}

}  // namespace weightlift
