// This process's counters since it started, for its metrics. Any thread may add to them.
#pragma once

#include <atomic>
#include <cstdint>

namespace weightlift {

// Running counts of bytes moved and of retries. Totals() is the process's instance.
struct ProcessTotals {
  // Bytes read from storage: page cache hits, direct I/O, cold buffered reads, and remote reads.
  std::atomic<uint64_t> cached_bytes = 0;
  std::atomic<uint64_t> direct_bytes = 0;
  std::atomic<uint64_t> buffered_bytes = 0;
  std::atomic<uint64_t> remote_bytes = 0;
  // Bytes of weights from and to other workers.
  std::atomic<uint64_t> received_bytes = 0;
  std::atomic<uint64_t> sent_bytes = 0;

  // HTTP requests that were retried.
  std::atomic<uint64_t> request_retries = 0;
  // Messages that failed their check, and whose bytes were fetched again.
  std::atomic<uint64_t> corrupt_messages = 0;
};

inline ProcessTotals& Totals() {
  static ProcessTotals totals;
  return totals;
}

}  // namespace weightlift
