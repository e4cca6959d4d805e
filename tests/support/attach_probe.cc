// Attaches through the client library, and prints what it finds as a line of JSON.
//
//   attach_probe [--socket P] [--name N] [--version V] [--mode read|own] [--device D]
//                [--no-digest] [--hold]
//
// With --hold it then obeys lines on stdin, until that closes:
//   digest     prints the line again, from the memory as it is now
//   scribble   inverts every byte of every shard and prints "ok", if the write is let through
//   unprotect  asks mprotect to make the shards writable, and prints "ok" or "refused"
#include <openssl/evp.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <iostream>
#include <memory>
#include <string>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/clock.h"
#include "base/status.h"
#include "loader/device/device_spec.h"
#include "worker/client/attach.h"

namespace weightlift {
namespace {

struct Arguments {
  AttachOptions options;
  bool digest = true;
  bool hold = false;
};

absl::StatusOr<Arguments> Parse(std::span<char*> words) {
  Arguments arguments;
  AttachOptions& options = arguments.options;
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string flag = words[i];
    if (flag == "--no-digest") arguments.digest = false;
    if (flag == "--hold") arguments.hold = true;
    if (flag == "--no-digest" || flag == "--hold") continue;
    if (++i == words.size()) return absl::InvalidArgumentError(flag + " needs a value");
    const std::string value = words[i];
    if (flag == "--socket") {
      options.socket = value;
    } else if (flag == "--name") {
      options.name = value;
    } else if (flag == "--device") {
      options.device = value;
    } else if (flag == "--mode" && (value == "read" || value == "own")) {
      options.mode = value == "own" ? AttachMode::kOwn : AttachMode::kRead;
    } else if (flag != "--version" || !absl::SimpleAtoi(value, &options.version.emplace())) {
      return absl::InvalidArgumentError(absl::StrCat("cannot use ", flag, " ", value));
    }
  }
  return arguments;
}

std::string Json(std::string_view text) {
  std::string json = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\' || static_cast<unsigned char>(c) < ' ') {
      absl::StrAppendFormat(&json, "\\u%04x", c);
    } else {
      json += c;
    }
  }
  return json + '"';
}

std::string Json(std::span<const uint64_t> numbers) {
  return absl::StrCat("[", absl::StrJoin(numbers, ", "), "]");
}

struct Probe {
  using Visit = absl::FunctionRef<absl::Status(Address, std::span<std::byte>)>;

  // Calls `visit` with a copy of each piece of the shard.
  absl::Status ForEachChunk(const AttachedShard& shard, Visit visit) const {
    std::vector<std::byte> chunk;
    for (uint64_t at = 0; at < shard.bytes; at += chunk.size()) {
      chunk.resize(std::min(shard.bytes - at, kMiB));
      const Address address = reinterpret_cast<Address>(shard.data) + at;
      WL_RETURN_IF_ERROR(device->Read(address, chunk));
      WL_RETURN_IF_ERROR(visit(address, chunk));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::string> Sha256(const AttachedShard& shard) const {
    const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> hash(EVP_MD_CTX_new(),
                                                                       EVP_MD_CTX_free);
    CHECK(EVP_DigestInit_ex(hash.get(), EVP_sha256(), nullptr));
    WL_RETURN_IF_ERROR(ForEachChunk(shard, [&](Address, std::span<std::byte> chunk) {
      CHECK(EVP_DigestUpdate(hash.get(), chunk.data(), chunk.size()));
      return absl::OkStatus();
    }));
    std::array<char, 32> digest{};
    CHECK(EVP_DigestFinal_ex(hash.get(), reinterpret_cast<unsigned char*>(digest.data()), nullptr));
    return absl::BytesToHexString({digest.data(), digest.size()});
  }

  absl::StatusOr<std::string> Describe(bool digest) const {
    std::vector<std::string> shards;
    for (const AttachedShard& shard :
         weights.shards().first(digest ? weights.shards().size() : 0)) {
      WL_ASSIGN_OR_RETURN(const std::string sha256, Sha256(shard));
      shards.push_back(absl::StrFormat(
          R"({"name": %s, "global_device": %d, "dtype": %s, "shape": %s, "global_shape": %s, )"
          R"("global_offsets": %s, "address": %d, "sha256": "%s"})",
          Json(shard.name), weights.global_device(), Json(shard.dtype), Json(shard.shape),
          Json(shard.global_shape), Json(shard.global_offsets),
          reinterpret_cast<Address>(shard.data), sha256));
    }
    return absl::StrFormat(
        R"({"version": %d, "global_device": %d, "uuid": %s, "seconds": %.6f, "shards": [%s]})",
        weights.version(), weights.global_device(), Json(weights.uuid()), seconds,
        absl::StrJoin(shards, ", "));
  }

  absl::StatusOr<std::string> Scribble() const {
    WL_ASSIGN_OR_RETURN(const auto queue, device->NewQueue());
    const auto invert = [&](Address address, std::span<std::byte> chunk) -> absl::Status {
      for (std::byte& byte : chunk) byte = ~byte;
      WL_RETURN_IF_ERROR(
          queue->Put({.from = chunk.data(), .to = address, .row_bytes = chunk.size()}));
      WL_ASSIGN_OR_RETURN(const CopyQueue::Ticket ticket, queue->Mark());
      return queue->Wait(ticket);
    };
    for (const AttachedShard& shard : weights.shards()) {
      WL_RETURN_IF_ERROR(ForEachChunk(shard, invert));
    }
    return "ok";
  }

  absl::StatusOr<std::string> Unprotect() const {
    if (!weights.uuid().empty()) return absl::InvalidArgumentError("unprotect is for host memory");
    for (const AttachedShard& shard : weights.shards()) {
      auto* page =
          reinterpret_cast<void*>(RoundDown(reinterpret_cast<Address>(shard.data), kPageBytes));
      if (shard.bytes > 0 && mprotect(page, kPageBytes, PROT_READ | PROT_WRITE) == 0) return "ok";
    }
    return "refused";
  }

  absl::StatusOr<std::string> Obey(const std::string& line) const {
    if (line == "digest") return Describe(true);
    if (line == "scribble") return Scribble();
    if (line == "unprotect") return Unprotect();
    return absl::InvalidArgumentError("no such command: " + line);
  }

  Attachment weights;
  double seconds = 0;
  std::unique_ptr<Device> device;
};

absl::Status Run(std::span<char*> words) {
  WL_ASSIGN_OR_RETURN(const Arguments arguments, Parse(words));
  const absl::Time start = SteadyNow();
  WL_ASSIGN_OR_RETURN(Attachment weights, Attach(arguments.options));
  const double seconds = absl::ToDoubleSeconds(SteadyNow() - start);

  const DeviceInfo info = {.kind = weights.uuid().empty() ? DeviceKind::kCpu : DeviceKind::kCuda,
                           .name = std::string(weights.device()),
                           .uuid = std::string(weights.uuid())};
  WL_ASSIGN_OR_RETURN(auto device, OpenDevice(info));
  const Probe probe = {std::move(weights), seconds, std::move(device)};
  WL_ASSIGN_OR_RETURN(std::string answer, probe.Describe(arguments.digest));
  std::cout << answer << '\n' << std::flush;
  for (std::string line; arguments.hold && std::getline(std::cin, line);) {
    WL_ASSIGN_OR_RETURN(answer, probe.Obey(line));
    std::cout << answer << '\n' << std::flush;
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace weightlift

int main(int argc, char** argv) {
  const absl::Status status = weightlift::Run(std::span(argv, argc).subspan(1));
  if (status.ok()) return 0;
  std::cerr << absl::StatusCodeToString(status.code()) << ": " << status.message() << '\n';
  return 1;
}
