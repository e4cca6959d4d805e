#include "fuzz/targets.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <fstream>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "base/machine.h"
#include "base/text.h"

namespace weightlift {

std::span<const FuzzTarget> FuzzTargets() {
  static const std::array targets = {HeaderTarget(), IndexTarget(),    ConfigTarget(),
                                     LayoutTarget(), ExchangeTarget(), AttachTarget()};
  return targets;
}

void CheckPlainText(std::string_view message) {
  CHECK(!message.empty() && Printable(message) == message) << Printable(message);
}

absl::Status Feed(const FuzzTarget& target, std::string_view input) {
  absl::Status verdict = target.take(input);
  if (!verdict.ok()) CheckPlainText(verdict.message());
  return verdict;
}

namespace {

const FuzzTarget& ChosenTarget() {
  static const std::string name = EnvironmentVariable("FUZZ_TARGET");
  const auto target = std::ranges::find(FuzzTargets(), name, &FuzzTarget::name);
  CHECK(target != FuzzTargets().end()) << "FUZZ_TARGET names no target";
  return *target;
}

}  // namespace

// What libFuzzer calls. The seeds are written to the folder FUZZ_CORPUS before it reads that.

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  const std::string corpus = EnvironmentVariable("FUZZ_CORPUS");
  if (corpus.empty()) return 0;
  const std::vector<std::string> seeds = ChosenTarget().seeds();
  for (size_t i = 0; i < seeds.size(); ++i) {
    CHECK(std::ofstream(absl::StrCat(corpus, "/seed-", i), std::ios::binary) << seeds[i]);
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  Feed(ChosenTarget(), {reinterpret_cast<const char*>(data), size}).IgnoreError();
  return 0;
}

}  // namespace weightlift
