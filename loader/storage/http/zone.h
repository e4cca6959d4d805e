// Classes of network addresses, so that a redirect cannot reach internal services (SSRF).
#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <string>

namespace weightlift {

// The class of an address, from the most public to the most internal.
enum class Zone : uint8_t {
  kPublic,
  kPrivate,  // Not routed on the internet.
  kLoopback,
  kLinkLocal,  // With the other addresses at which clouds hand out credentials.
};

Zone ZoneOf(const sockaddr& address);

// The zone of `host` by its spelling alone, so a name other than localhost counts as public.
Zone ZoneOfHost(const std::string& host);

// Whether `host` has addresses, and only public ones. May wait for DNS.
bool ResolvesToPublic(const std::string& host);

}  // namespace weightlift
