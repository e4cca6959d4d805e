// The least that a loader must do: read one file into fresh huge pages, and understand none of it.
//
// Usage: read_probe FILE direct|buffered THREADS [--digest]
// Prints {"seconds": ...}, and with --digest the "sha256" of what it read.

#include <fcntl.h>
#include <openssl/sha.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <iostream>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"

namespace weightlift {
namespace {

constexpr size_t kBlockBytes = size_t{8} << 20;
constexpr size_t kHugePageBytes = size_t{2} << 20;

// Room for whole blocks, since a direct read cannot ask for part of a page. Freed by the exit.
unsigned char* AllocateHugePages(size_t bytes) {
  const size_t mapped = bytes + kBlockBytes + kHugePageBytes;
  void* memory = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  PCHECK(memory != MAP_FAILED) << "mmap";
  PCHECK(madvise(memory, mapped, MADV_HUGEPAGE) == 0) << "no huge pages";
  const size_t padding = -reinterpret_cast<uintptr_t>(memory) % kHugePageBytes;
  return static_cast<unsigned char*>(memory) + padding;
}

std::span<unsigned char> ReadFile(const char* path, bool direct, int threads) {
  const int fd = open(path, O_RDONLY | O_CLOEXEC | (direct ? O_DIRECT : 0));
  struct stat status{};
  PCHECK(fd >= 0 && fstat(fd, &status) == 0) << path;
  const size_t size = status.st_size;
  unsigned char* memory = AllocateHugePages(size);

  std::atomic<size_t> next = 0;
  std::vector<std::jthread> readers(threads);
  for (std::jthread& reader : readers) {
    reader = std::jthread([&] {
      for (size_t at = next.fetch_add(kBlockBytes); at < size; at = next.fetch_add(kBlockBytes)) {
        const size_t end = at + kBlockBytes;
        while (at < std::min(end, size)) {
          const ssize_t count = pread(fd, memory + at, end - at, static_cast<off_t>(at));
          PCHECK(count > 0) << path;
          at += count;
        }
      }
    });
  }
  readers.clear();
  close(fd);
  return {memory, size};
}

std::string Sha256(std::span<const unsigned char> bytes) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(bytes.data(), bytes.size(), digest.data());
  std::string text;
  for (const unsigned char byte : digest) absl::StrAppendFormat(&text, "%02x", byte);
  return text;
}

}  // namespace
}  // namespace weightlift

int main(int argc, char** argv) {
  const std::vector<std::string_view> args(argv, argv + argc);
  const bool digest = argc == 5 && args[4] == "--digest";
  int threads = 0;
  if ((argc != 4 && !digest) || (args[2] != "direct" && args[2] != "buffered") ||
      !absl::SimpleAtoi(args[3], &threads) || threads < 1) {
    std::cerr << "Usage: read_probe FILE direct|buffered THREADS [--digest]\n";
    return 2;
  }
  const auto start = std::chrono::steady_clock::now();
  const auto bytes = weightlift::ReadFile(argv[1], args[2] == "direct", threads);
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  std::cout << absl::StrFormat(R"({"seconds": %f, "sha256": "%s"})", seconds.count(),
                               digest ? weightlift::Sha256(bytes) : "")
            << '\n';
}
