#include "loader/storage/http/zone.h"

#include <arpa/inet.h>
#include <netdb.h>

#include <array>
#include <cstring>
#include <memory>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"

namespace weightlift {
namespace {

struct Subnet {
  const char* base;
  int bits;
  Zone zone;
};

// The first subnet that holds an address counts.
constexpr auto kV4Subnets = std::to_array<Subnet>({
    {"169.254.0.0", 16, Zone::kLinkLocal},
    {"100.100.100.200", 32, Zone::kLinkLocal},  // Alibaba Cloud.
    {"168.63.129.16", 32, Zone::kLinkLocal},    // Azure.
    {"127.0.0.0", 8, Zone::kLoopback},
    {"0.0.0.0", 8, Zone::kLoopback},  // A connection to 0.0.0.0 ends at this machine too.
    {"10.0.0.0", 8, Zone::kPrivate},
    {"100.64.0.0", 10, Zone::kPrivate},
    {"172.16.0.0", 12, Zone::kPrivate},
    {"192.0.0.0", 24, Zone::kPrivate},
    {"192.168.0.0", 16, Zone::kPrivate},
    {"198.18.0.0", 15, Zone::kPrivate},
    {"224.0.0.0", 3, Zone::kPrivate},
});

constexpr auto kV6Subnets = std::to_array<Subnet>({
    {"fe80::", 10, Zone::kLinkLocal},
    {"fd00:ec2::", 32, Zone::kLinkLocal},     // AWS.
    {"fd20:ce::254", 128, Zone::kLinkLocal},  // Google Cloud.
    {"::", 127, Zone::kLoopback},
    {"2000::", 3, Zone::kPublic},
});

bool IsInSubnet(int family, const void* ip, const char* base, int bits) {
  std::array<uint8_t, sizeof(in6_addr)> first{};
  inet_pton(family, base, first.data());
  const auto* bytes = static_cast<const uint8_t*>(ip);
  const int whole = bits / 8;
  return std::memcmp(bytes, first.data(), whole) == 0 &&
         (bits % 8 == 0 || (bytes[whole] ^ first[whole]) >> (8 - bits % 8) == 0);
}

Zone ZoneOfV4(const void* ip) {
  for (const Subnet& subnet : kV4Subnets) {
    if (IsInSubnet(AF_INET, ip, subnet.base, subnet.bits)) return subnet.zone;
  }
  return Zone::kPublic;
}

Zone ZoneOfV6(const in6_addr& ip) {
  // Mapped, or translated by NAT64.
  if (IN6_IS_ADDR_V4MAPPED(&ip) || IsInSubnet(AF_INET6, &ip, "64:ff9b::", 96)) {
    return ZoneOfV4(&ip.s6_addr[12]);
  }
  for (const Subnet& subnet : kV6Subnets) {
    if (IsInSubnet(AF_INET6, &ip, subnet.base, subnet.bits)) return subnet.zone;
  }
  return Zone::kPrivate;
}

}  // namespace

Zone ZoneOf(const sockaddr& address) {
  switch (address.sa_family) {
    case AF_INET:
      return ZoneOfV4(&reinterpret_cast<const sockaddr_in&>(address).sin_addr);
    case AF_INET6:
      return ZoneOfV6(reinterpret_cast<const sockaddr_in6&>(address).sin6_addr);
    default:
      return Zone::kLoopback;
  }
}

Zone ZoneOfHost(const std::string& host) {
  const std::string name = absl::AsciiStrToLower(absl::StripSuffix(host, "."));
  if (name == "localhost" || name.ends_with(".localhost")) return Zone::kLoopback;
  if (in_addr four{}; inet_aton(name.c_str(), &four) != 0) return ZoneOfV4(&four);
  if (in6_addr six{}; inet_pton(AF_INET6, name.c_str(), &six) == 1) return ZoneOfV6(six);
  return Zone::kPublic;
}

bool ResolvesToPublic(const std::string& host) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), nullptr, &hints, &found) != 0) return false;
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  for (; found != nullptr; found = found->ai_next) {
    if (ZoneOf(*found->ai_addr) != Zone::kPublic) return false;
  }
  return true;
}

}  // namespace weightlift
