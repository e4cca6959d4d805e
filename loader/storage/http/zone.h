// How far inside a machine's defences a network address lies.
#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <string>

namespace weightlift {

// From the outside in.
enum class Zone : uint8_t {
  kPublic,
  kPrivate,  // Not routed on the internet.
  kLoopback,
  kLinkLocal,  // With the other addresses at which clouds hand out credentials.
};

Zone ZoneOf(const sockaddr& address);

// By its spelling alone, so a name other than localhost counts as public.
Zone ZoneOfHost(const std::string& host);

// Whether it has addresses, and only public ones. May wait for DNS.
bool ResolvesToPublic(const std::string& host);

}  // namespace weightlift
