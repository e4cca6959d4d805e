#include "loader/device/stand_in/settings.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <optional>
#include <sstream>

namespace weightlift::stand_in {
namespace {

std::optional<std::string> Variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): as the driver does.
  return value == nullptr ? std::nullopt : std::optional<std::string>(value);
}

std::vector<std::string> Split(const std::string& text, char separator) {
  std::vector<std::string> words;
  std::istringstream stream(text);
  for (std::string word; std::getline(stream, word, separator);) words.push_back(word);
  return words;
}

uint64_t Number(const std::string& text) {
  uint64_t number = 0;
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, number);
  if (error != std::errc() || stop != end) {
    std::fprintf(stderr, "stand-in CUDA driver: '%s' is not a number\n", text.c_str());
    std::abort();
  }
  return number;
}

uint64_t NumberVariable(const char* name, uint64_t otherwise) {
  const std::optional<std::string> text = Variable(name);
  return text ? Number(*text) : otherwise;
}

// A GPU's UUID, the same in every process. The first byte tells the devices apart, so that prefixes
// work.
CUuuid UuidOf(uint64_t index) {
  CUuuid uuid{};
  std::memset(uuid.bytes, 0x5A, sizeof(uuid.bytes));
  uuid.bytes[0] = static_cast<char>(index);
  return uuid;
}

// Whether `word`, of CUDA_VISIBLE_DEVICES, is the device's index or the start of its UUID.
bool Names(const std::string& word, uint64_t index) {
  std::array<char, 64> uuid{};
  std::snprintf(uuid.data(), uuid.size(), "GPU-%02x5a5a5a-5a5a-5a5a-5a5a-5a5a5a5a5a5a",
                static_cast<unsigned>(index));
  return word == std::to_string(index) ||
         (word.size() >= 6 && std::string(uuid.data()).starts_with(word));
}

std::vector<CUuuid> VisibleDevices(uint64_t count) {
  std::vector<CUuuid> devices;
  const std::optional<std::string> visible = Variable("CUDA_VISIBLE_DEVICES");
  if (!visible) {
    for (uint64_t index = 0; index < count; ++index) devices.push_back(UuidOf(index));
    return devices;
  }
  for (const std::string& word : Split(*visible, ',')) {
    uint64_t index = 0;
    while (index < count && !Names(word, index)) ++index;
    // As with the real driver, an entry that names nothing ends the list.
    if (index == count) break;
    devices.push_back(UuidOf(index));
  }
  return devices;
}

Fault ReadFault() {
  const std::vector<std::string> words = Split(Variable("STAND_IN_CUDA_FAIL").value_or(""), ':');
  Fault fault;
  if (!words.empty()) fault.function = words[0];
  if (words.size() > 1 && !words[1].empty()) fault.call = Number(words[1]);
  if (words.size() > 2) fault.result = static_cast<CUresult>(Number(words[2]));
  return fault;
}

}  // namespace

int Settings::GroupOf(CUdevice device) const {
  const auto index = static_cast<unsigned char>(devices[device].bytes[0]);
  return group_size == 0 ? -1 : static_cast<int>(index / group_size);
}

Settings ReadSettings() {
  return {
      .devices = VisibleDevices(NumberVariable("STAND_IN_CUDA_DEVICES", 4)),
      .memory_bytes = NumberVariable("STAND_IN_CUDA_MEMORY", uint64_t{8} << 30U),
      .group_size = NumberVariable("STAND_IN_CUDA_GROUP_SIZE", 0),
      .out_of_peers = NumberVariable("STAND_IN_CUDA_OUT_OF_PEERS", UINT64_MAX),
      .granularity = NumberVariable("STAND_IN_CUDA_GRANULARITY", uint64_t{2} << 20U),
      .max_pitch = NumberVariable("STAND_IN_CUDA_MAX_PITCH", std::numeric_limits<int>::max()),
      .can_share = NumberVariable("STAND_IN_CUDA_CAN_SHARE", 1) != 0,
      .can_rdma = NumberVariable("STAND_IN_CUDA_CAN_RDMA", 1) != 0,
      .compute_mode = static_cast<CUcomputemode>(NumberVariable("STAND_IN_CUDA_COMPUTE_MODE", 0)),
      .capturing = NumberVariable("STAND_IN_CUDA_CAPTURING", 0) != 0,
      .wait_ms = NumberVariable("STAND_IN_CUDA_WAIT_MS", 0),
      .fault = ReadFault(),
      .log_path = Variable("STAND_IN_CUDA_LOG").value_or("")};
}

}  // namespace weightlift::stand_in
