// Assertions on absl::Status, scratch folders, and what seeded tests need.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>

#include "absl/log/check.h"
#include "base/status.h"

namespace weightlift {

inline absl::Status StatusOf(const absl::Status& status) { return status; }
template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// Matches a Status or StatusOr with this code whose message contains `text`.
MATCHER_P2(IsError, code, text, "") {
  const absl::Status status = StatusOf(arg);
  *result_listener << status;
  return status.code() == code && status.message().find(text) != std::string_view::npos;
}

#ifdef WEIGHTLIFT_SANITIZED
inline constexpr bool kSanitized = true;
#else
inline constexpr bool kSanitized = false;
#endif

// How many rounds a long loop takes. A sanitizer build is far slower, so it takes fewer.
constexpr int Rounds(int usual) { return kSanitized ? std::max(usual / 20, 12) : usual; }

// SplitMix64, which stays quick without the optimiser, where <random> does not.
inline std::string RandomBytes(size_t size, uint64_t seed) {
  std::string bytes(size + 8, 0);
  char* const out = bytes.data();
  for (size_t at = 0; at < size; at += 8) {
    uint64_t word = seed += 0x9E3779B97F4A7C15;
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9;
    word = (word ^ word >> 27) * 0x94D049BB133111EB;
    word ^= word >> 31;
    std::memcpy(out + at, &word, 8);
  }
  bytes.resize(size);
  return bytes;
}

// A fresh folder, removed with its contents on destruction.
class ScratchFolder {
 public:
  ScratchFolder() : path_(testing::TempDir() + "weightlift-XXXXXX") {
    CHECK(mkdtemp(path_.data()) != nullptr);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::string& path() const { return path_; }

  // Writes a file, and any folders above it. Returns its path.
  std::string Write(std::string_view name, std::string_view contents) const {
    const std::filesystem::path file = std::filesystem::path(path_) / name;
    std::filesystem::create_directories(file.parent_path());
    CHECK(std::ofstream(file, std::ios::binary) << contents);
    return file;
  }

 private:
  std::string path_;
};

}  // namespace weightlift

#define WL_ASSERT_OK(expression) ASSERT_EQ(::weightlift::StatusOf(expression), absl::OkStatus())
#define WL_EXPECT_OK(expression) EXPECT_EQ(::weightlift::StatusOf(expression), absl::OkStatus())

#define WL_ASSERT_OK_AND_ASSIGN(target, expression) \
  WL_ASSERT_OK_AND_ASSIGN_INNER(WL_CONCAT(wl_result_, __LINE__), target, expression)
// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define WL_ASSERT_OK_AND_ASSIGN_INNER(result, target, expression) \
  auto result = (expression);                                     \
  ASSERT_TRUE(result.ok()) << result.status();                    \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
