#include "transport/peer_address.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/machine.h"

namespace weightlift {
namespace {

constexpr std::string_view kVersion = "peer2";

}  // namespace

PeerAddress PeerAddress::New() {
  struct stat network{};
  if (stat("/proc/thread-self/ns/net", &network) != 0) network.st_ino = 0;
  return {.scope = absl::StrCat(MachineId(), "/", network.st_ino),
          .user = absl::StrCat(geteuid()),
          .token = NewSecret()};
}

std::optional<PeerAddress> PeerAddress::Parse(std::string_view text) {
  const std::vector<std::string> fields = absl::StrSplit(text, ',');
  if (fields.size() != 7 || fields[0] != kVersion || fields[3].size() != kSecretLength ||
      !std::ranges::all_of(text, absl::ascii_isgraph)) {
    return std::nullopt;
  }
  return PeerAddress{fields[1], fields[2], fields[3], fields[4], fields[5], fields[6]};
}

std::string PeerAddress::Serialize() const {
  return absl::StrJoin(std::tie(kVersion, scope, user, token, socket, network, pin), ",");
}

std::string NewSecret() {
  std::array<unsigned char, kSecretLength / 2> bytes{};
  PCHECK(getentropy(bytes.data(), bytes.size()) == 0);
  return absl::BytesToHexString({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
}

bool IsSameSecret(std::string_view a, std::string_view b) {
  // Not by OpenSSL, which ranks of mpirun would have to load just for this.
  volatile int differences = a.size() == b.size() ? 0 : 1;
  for (size_t i = 0; i < std::min(a.size(), b.size()); ++i) {
    differences = differences | (a[i] ^ b[i]);
  }
  return differences == 0;
}

}  // namespace weightlift
