// Control of the stand-in driver from within a test that has it on LD_LIBRARY_PATH.
#pragma once

#include <dlfcn.h>

#include <cstdlib>
#include <fstream>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "base/testing.h"

namespace weightlift {

// The stand-in driver's log, parsed.
struct StandInLog {
  // Violations and leaks.
  std::vector<std::string> problems;
  std::map<std::string, int> calls;
  int injected = 0;
  int pageable_copies = 0;
  uint64_t slow_bytes_back = 0;
  int rdma_allocations = 0;
};

// One run of the stand-in driver, as if in a process of its own with these environment variables.
// NOLINTBEGIN(concurrency-mt-unsafe): tests change the environment while they have one thread.
class StandIn {
 public:
  using Variables = std::map<std::string, std::string>;

  // Whether libcuda.so.1 is the stand-in.
  static bool IsLoaded() { return RestartFunction() != nullptr; }

  explicit StandIn(Variables variables = {}) : variables_(std::move(variables)) {
    CHECK(IsLoaded()) << "the stand-in driver is not the libcuda.so.1 that this process finds";
    RestartFunction()();
    variables_["STAND_IN_CUDA_LOG"] = folder_.path() + "/log";
    for (const auto& [name, value] : variables_) setenv(name.c_str(), value.c_str(), 1);
  }
  StandIn(const StandIn&) = delete;
  StandIn& operator=(const StandIn&) = delete;
  ~StandIn() {
    RestartFunction()();
    for (const auto& [name, value] : variables_) unsetenv(name.c_str());
  }

  // Ends this run. Whatever is still held counts as a leak.
  StandInLog Finish() {
    RestartFunction()();
    StandInLog log;
    std::ifstream file(variables_["STAND_IN_CUDA_LOG"]);
    for (std::string kind, rest; file >> kind && std::getline(file >> std::ws, rest);) {
      if (kind == "calls:") {
        log.calls[rest.substr(0, rest.find(' '))] = std::stoi(rest.substr(rest.find(' ')));
      } else if (kind == "injected:") {
        ++log.injected;
      } else if (kind == "pageable:") {
        log.pageable_copies = std::stoi(rest);
      } else if (kind == "slow-back:") {
        log.slow_bytes_back = std::stoull(rest);
      } else if (kind == "rdma:") {
        log.rdma_allocations = std::stoi(rest);
      } else {
        log.problems.push_back(kind.append(" ").append(rest));
      }
    }
    return log;
  }

 private:
  using Restart = void (*)();

  static Restart RestartFunction() {
    static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
    return library ? reinterpret_cast<Restart>(dlsym(library, "RestartStandIn")) : nullptr;
  }

  ScratchFolder folder_;
  Variables variables_;
};
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace weightlift
