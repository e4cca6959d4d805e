#include "loader/storage/http/http_pool.h"

#include <curl/curl.h>
#include <pthread.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <deque>
#include <map>
#include <thread>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "base/clock.h"
#include "base/parallel.h"
#include "base/waker.h"
#include "loader/storage/http/curl_transfer.h"

namespace weightlift {
namespace {

constexpr int kMaxThreads = 8;
constexpr int kIdleMilliseconds = 60'000;

using Tries = std::vector<std::shared_ptr<HttpTry>>;

// One thread's libcurl multi handle, with its transfers and connections.
class CurlLoop {
 public:
  explicit CurlLoop(int connections_per_host) {
    CHECK(multi_ != nullptr);
    // By default the cache shrinks with the transfers, and so is lost at every lull.
    curl_multi_setopt(multi_, CURLMOPT_MAXCONNECTS, int64_t{2} * connections_per_host);
  }

  // Starts `fresh`, advances the transfers without waiting, and returns the tries that have ended.
  Tries Turn(Tries fresh) {
    const std::scoped_lock lock(busy);
    Tries ended;
    for (std::shared_ptr<HttpTry>& attempt : fresh) {
      attempt->started = SteadyNow();
      attempt->running = true;
      auto transfer = std::make_unique<CurlTransfer>(std::move(attempt));
      if (CURL* handle = transfer->handle()) {
        CHECK_EQ(curl_multi_add_handle(multi_, handle), CURLM_OK);
        transfers_[handle] = std::move(transfer);
      } else {
        ended.push_back(transfer->attempt());
      }
    }
    int left = 0;
    curl_multi_perform(multi_, &left);
    while (const CURLMsg* message = curl_multi_info_read(multi_, &left)) {
      const auto done = transfers_.find(message->easy_handle);
      done->second->End(message->data.result);
      Remove(done, ended);
    }
    for (auto next = transfers_.begin(); next != transfers_.end();) {
      if (const auto it = next++; it->second->attempt()->cancelled) Remove(it, ended);
    }
    return ended;
  }

  void Wait() {
    curl_waitfd woken = {.fd = waker.fd(), .events = CURL_WAIT_POLLIN};
    curl_multi_poll(multi_, &woken, 1, kIdleMilliseconds, nullptr);
    if (woken.revents != 0) waker.Wait(absl::ZeroDuration());
  }

  Waker waker;
  // Held while the loop may be inside OpenSSL. Its thread takes the pool's mutex only without it.
  std::mutex busy;
  // Under the pool's mutex.
  Tries inbox;

 private:
  using Transfers = std::map<CURL*, std::unique_ptr<CurlTransfer>>;

  void Remove(Transfers::iterator transfer, Tries& ended) {
    curl_multi_remove_handle(multi_, transfer->first);
    ended.push_back(transfer->second->attempt());
    transfers_.erase(transfer);
  }

  CURLM* const multi_ = curl_multi_init();
  Transfers transfers_;
};

// The process's CurlLoops, and each host's queue of tries. Never destroyed, so that no thread can
// outlive it.
class HttpPool {
 public:
  static HttpPool& Get() {
    static HttpPool* const pool = [] {
      auto* made = new HttpPool();
      pthread_atfork([] { Get().Pause(); }, [] { Get().Resume(); }, [] { Get().StartOver(); });
      return made;
    }();
    return *pool;
  }

  void Start(std::shared_ptr<HttpTry> attempt, bool urgent) {
    [[maybe_unused]] static const bool has_curl = [] {
      CHECK_EQ(curl_global_init(CURL_GLOBAL_DEFAULT), CURLE_OK);
      // Registered after OpenSSL's clean-up, and so run before it.
      CHECK_EQ(std::atexit([] { Get().Stop(); }), 0);
      return true;
    }();
    const std::scoped_lock lock(mutex_);
    if (state_->loops.empty()) state_->threads = std::clamp(UsableCores(), 1, kMaxThreads);
    Host& host = state_->hosts[attempt->origin];
    host.waiting.insert(urgent ? host.waiting.begin() : host.waiting.end(), std::move(attempt));
    Dispatch(host);
  }

  void WakeAll() {
    const std::scoped_lock lock(mutex_);
    for (const auto& loop : state_->loops) loop->waker.Wake();
  }

 private:
  // The waiting and running tries of one origin.
  struct Host {
    std::deque<std::shared_ptr<HttpTry>> waiting;
    // How many tries run on each loop. Each has an equal share, since a connection cannot move
    // between them.
    std::array<int, kMaxThreads> running{};
    bool has_answered = false;
  };

  // The part of the pool that a forked child replaces.
  struct State {
    int threads = 0;  // Chosen at the first request.
    std::vector<std::unique_ptr<CurlLoop>> loops;
    std::map<std::string, Host> hosts;
    // The parent process's state. Closing its connections here would end them there too.
    std::unique_ptr<State> inherited;
  };

  void Dispatch(Host& host) {
    const int share = kConnectionsPerHost / state_->threads;
    while (!host.waiting.empty() && !stopped_) {
      if (host.waiting.front()->cancelled) {
        host.waiting.pop_front();
        continue;
      }
      int* least = std::min_element(host.running.data(), host.running.data() + state_->threads);
      if (*least >= share) return;
      ++*least;
      const size_t index = least - host.running.data();
      while (index >= state_->loops.size()) AddLoop(share);
      CurlLoop& loop = *state_->loops[index];
      host.waiting.front()->origin_has_answered = host.has_answered;
      loop.inbox.push_back(std::move(host.waiting.front()));
      host.waiting.pop_front();
      if (loop.inbox.size() == 1) loop.waker.Wake();
    }
  }

  void AddLoop(int share) {
    const size_t index = state_->loops.size();
    CurlLoop* loop = state_->loops.emplace_back(std::make_unique<CurlLoop>(share)).get();
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    std::thread([this, loop, index] { Serve(*loop, index); }).detach();
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  [[noreturn]] void Serve(CurlLoop& loop, size_t index) {
    pthread_setname_np(pthread_self(), "weightlift-http");
    for (Tries ended;;) {
      Tries fresh;
      {
        const std::scoped_lock lock(mutex_);
        for (const std::shared_ptr<HttpTry>& attempt : ended) {
          Host& host = state_->hosts[attempt->origin];
          --host.running[index];
          host.has_answered |= attempt->response.status != 0;
          Dispatch(host);
        }
        fresh.swap(loop.inbox);
      }
      for (const std::shared_ptr<HttpTry>& attempt : std::exchange(ended, {})) {
        attempt->ended = SteadyNow();
        attempt->finished = true;
        attempt->notification->Notify();
      }
      ended = loop.Turn(std::move(fresh));
      if (ended.empty()) loop.Wait();
    }
  }

  // Brings every thread to where it holds no lock of OpenSSL's or ours.
  void Pause() {
    mutex_.lock();
    if (stopped_) return;
    for (const auto& loop : state_->loops) loop->busy.lock();
  }

  void Resume() {
    if (!stopped_) {
      for (const auto& loop : state_->loops) loop->busy.unlock();
    }
    mutex_.unlock();
  }

  void StartOver() {
    Resume();
    auto fresh = std::make_unique<State>();
    fresh->inherited = std::move(state_);
    state_ = std::move(fresh);
  }

  void Stop() {
    Pause();
    stopped_ = true;
    mutex_.unlock();
  }

  std::mutex mutex_;
  std::unique_ptr<State> state_ = std::make_unique<State>();
  bool stopped_ = false;
};

// Not at the first request, since a fork that is under way then would miss the pool's handlers.
[[gnu::constructor]] void MakeHttpPool() { HttpPool::Get(); }

}  // namespace

void StartTry(std::shared_ptr<HttpTry> attempt, bool urgent) {
  HttpPool::Get().Start(std::move(attempt), urgent);
}

void CancelTry(HttpTry& attempt) {
  attempt.cancelled = true;
  if (attempt.running && !attempt.finished) HttpPool::Get().WakeAll();
}

}  // namespace weightlift
