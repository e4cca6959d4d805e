// What a worker tells its peers, and the secrets in it.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace weightlift {

// A worker's transport address: how peers reach it, and the token that admits them. Only `network`
// may be shown to anyone.
struct PeerAddress {
  // Equal for processes that share a loopback interface.
  std::string scope;
  std::string user;
  std::string token;
  // The name of an abstract Unix socket. Empty without shared memory.
  std::string socket;
  // HOST:PORT or, under mpirun, "rank:N".
  std::string network;
  // The SHA-256 of its certificate. Empty without TLS.
  std::string pin;

  // An address with this process's scope and user, and a new token.
  static PeerAddress New();
  static std::optional<PeerAddress> Parse(std::string_view text);
  std::string Serialize() const;
};

inline constexpr size_t kSecretLength = 32;

// A random secret, in hexadecimal.
std::string NewSecret();

// Takes constant time.
bool IsSameSecret(std::string_view a, std::string_view b);

}  // namespace weightlift
