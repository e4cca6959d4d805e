// Where a server listens or a client connects, and how that is protected.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace weightlift {

// A host, by name or IP, and a TCP port.
struct NetworkAddress {
  std::string host;
  uint16_t port = 0;

  // Reads HOST:PORT or [IPV6]:PORT. With just PORT or :PORT, the host is 127.0.0.1.
  static absl::StatusOr<NetworkAddress> Parse(std::string_view text);

  // Judges the host by its spelling alone: of all names, only "localhost" counts.
  bool IsLoopback() const;
  // Whether the host stands for all of this machine's addresses.
  bool IsWildcard() const;
  std::string ToString() const;
};

// The command's security flags.
struct SecurityFlags {
  std::string tls_cert;
  std::string tls_key;
  std::string tls_ca;
  std::string token_file;
  bool tls = false;
  bool insecure = false;
};

// An address and its checked security settings, with the contents of the files that the flags name.
struct Endpoint {
  NetworkAddress address;
  bool tls = false;
  std::string certificate;
  std::string key;
  // The CA certificates that verify the other end. For a client, empty means the system's.
  std::string authority;
  std::string token;
  // For a client: the name that the server's certificate must have, if not that in `address`.
  std::string tls_name;
  // For a client: the pin of the server's throw-away certificate, in place of an authority.
  std::string pin;
  // For a server: it admits clients by the pins of their throw-away certificates.
  bool pins_clients = false;
  // Whoever is at the other end of a loopback connection will do, even with no token or TLS.
  bool insecure = false;

  // For a server: whether it encrypts, and can tell who is calling.
  bool IsGuarded() const { return tls && (!authority.empty() || !token.empty() || pins_clients); }

  // Whether the value of an "authorization" header is this bearer token. Takes constant time.
  bool Admits(std::string_view authorization) const;
};

// Anything but loopback needs TLS and a way to tell who is calling, or `insecure`.
absl::StatusOr<Endpoint> ListeningEndpoint(std::string_view address, const SecurityFlags& flags);

// A token leaves the machine only under TLS, or with `insecure`.
absl::StatusOr<Endpoint> DialingEndpoint(std::string_view address, const SecurityFlags& flags);

}  // namespace weightlift
