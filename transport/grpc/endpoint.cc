#include "transport/grpc/endpoint.h"

#include <arpa/inet.h>
#include <openssl/crypto.h>
#include <openssl/pem.h>

#include <algorithm>
#include <memory>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/small_file.h"
#include "base/status.h"
#include "base/text.h"

namespace weightlift {
namespace {

template <typename T>
using OpenSsl = std::unique_ptr<T, void (*)(T*)>;

template <typename T>
OpenSsl<T> ParsePem(const std::string& pem, T* (*read)(BIO*, T**, pem_password_cb*, void*),
                    void (*free)(T*)) {
  const OpenSsl<BIO> text(BIO_new_mem_buf(pem.data(), static_cast<int>(pem.size())), BIO_vfree);
  // Without a callback, OpenSSL would ask for a password on the terminal.
  return {read(text.get(), nullptr, [](char*, int, int, void*) { return -1; }, nullptr), free};
}

absl::Status Refuse(std::string_view flag, const std::string& path, std::string_view why) {
  return absl::InvalidArgumentError(absl::StrCat(flag, " ", path, ": ", why));
}

absl::StatusOr<std::string> ReadFlagFile(std::string_view flag, const std::string& path) {
  if (path.empty()) return "";
  absl::StatusOr<std::string> contents = ReadSmallFile(path);
  if (!contents.ok()) return Refuse(flag, path, contents.status().message());
  return contents;
}

// gRPC would only say that it cannot start.
absl::Status CheckPems(const Endpoint& endpoint, const SecurityFlags& flags) {
  if (!flags.tls_ca.empty() && !ParsePem(endpoint.authority, PEM_read_bio_X509, X509_free)) {
    return Refuse("--tls-ca", flags.tls_ca, "it holds no PEM certificate");
  }
  if (flags.tls_cert.empty()) return absl::OkStatus();
  const auto certificate = ParsePem(endpoint.certificate, PEM_read_bio_X509, X509_free);
  if (!certificate) return Refuse("--tls-cert", flags.tls_cert, "it holds no PEM certificate");
  const auto key = ParsePem(endpoint.key, PEM_read_bio_PrivateKey, EVP_PKEY_free);
  if (!key) return Refuse("--tls-key", flags.tls_key, "it holds no unencrypted PEM key");
  if (X509_check_private_key(certificate.get(), key.get()) == 1) return absl::OkStatus();
  return Refuse("--tls-key", flags.tls_key, "it is not the key of the certificate");
}

absl::StatusOr<Endpoint> ReadEndpoint(std::string_view address, const SecurityFlags& flags) {
  if (flags.tls_cert.empty() != flags.tls_key.empty()) {
    return absl::InvalidArgumentError("--tls-cert and --tls-key go together");
  }
  Endpoint endpoint{.tls = flags.tls || !flags.tls_cert.empty() || !flags.tls_ca.empty(),
                    .insecure = flags.insecure};
  WL_ASSIGN_OR_RETURN(endpoint.address, NetworkAddress::Parse(address));
  WL_ASSIGN_OR_RETURN(endpoint.certificate, ReadFlagFile("--tls-cert", flags.tls_cert));
  WL_ASSIGN_OR_RETURN(endpoint.key, ReadFlagFile("--tls-key", flags.tls_key));
  WL_ASSIGN_OR_RETURN(endpoint.authority, ReadFlagFile("--tls-ca", flags.tls_ca));
  WL_ASSIGN_OR_RETURN(endpoint.token, ReadFlagFile("--token-file", flags.token_file));
  WL_RETURN_IF_ERROR(CheckPems(endpoint, flags));
  absl::StripAsciiWhitespace(&endpoint.token);
  if (!flags.token_file.empty() && (endpoint.token.empty() || endpoint.token.size() > 4096 ||
                                    !std::ranges::all_of(endpoint.token, absl::ascii_isgraph))) {
    return Refuse("--token-file", flags.token_file,
                  "a token is one word of up to 4096 printable ASCII characters");
  }
  return endpoint;
}

}  // namespace

absl::StatusOr<NetworkAddress> NetworkAddress::Parse(std::string_view text) {
  const size_t colon = text.rfind(':');
  std::string_view host = colon == std::string_view::npos ? "" : text.substr(0, colon);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);
  const bool plain = std::ranges::all_of(host, [&](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains(bracketed ? ".:%" : ".-_", c);
  });
  uint32_t port = 0;
  if (!plain || !absl::SimpleAtoi(text.substr(colon + 1), &port) || port > UINT16_MAX) {
    return absl::InvalidArgumentError(
        absl::StrCat(Quote(text), " is not an address; write HOST:PORT, or PORT for loopback"));
  }
  return NetworkAddress{.host = std::string(host.empty() ? "127.0.0.1" : host),
                        .port = static_cast<uint16_t>(port)};
}

bool NetworkAddress::IsLoopback() const {
  in_addr v4{};
  if (inet_pton(AF_INET, host.c_str(), &v4) == 1) return ntohl(v4.s_addr) >> 24 == IN_LOOPBACKNET;
  in6_addr v6{};
  if (inet_pton(AF_INET6, host.c_str(), &v6) == 1) return IN6_IS_ADDR_LOOPBACK(&v6);
  return host == "localhost";
}

bool NetworkAddress::IsWildcard() const {
  in6_addr ip{};
  return (inet_pton(AF_INET, host.c_str(), &ip) == 1 ||
          inet_pton(AF_INET6, host.c_str(), &ip) == 1) &&
         IN6_IS_ADDR_UNSPECIFIED(&ip);
}

std::string NetworkAddress::ToString() const {
  return absl::StrCat(absl::StrContains(host, ':') ? absl::StrCat("[", host, "]") : host, ":",
                      port);
}

bool Endpoint::Admits(std::string_view authorization) const {
  constexpr std::string_view kScheme = "Bearer ";
  if (token.empty() || !absl::StartsWithIgnoreCase(authorization, kScheme)) return false;
  authorization.remove_prefix(kScheme.size());
  return authorization.size() == token.size() &&
         CRYPTO_memcmp(authorization.data(), token.data(), token.size()) == 0;
}

absl::StatusOr<Endpoint> ListeningEndpoint(std::string_view address, const SecurityFlags& flags) {
  WL_ASSIGN_OR_RETURN(Endpoint endpoint, ReadEndpoint(address, flags));
  if (endpoint.tls && endpoint.certificate.empty()) {
    return absl::InvalidArgumentError("listening with TLS needs --tls-cert and --tls-key");
  }
  if (endpoint.IsGuarded() || flags.insecure || endpoint.address.IsLoopback()) return endpoint;
  return absl::InvalidArgumentError(absl::StrCat(
      "listening on ", endpoint.address.ToString(),
      ", which is not loopback, needs TLS (--tls-cert, --tls-key) with client certificates "
      "(--tls-ca) or a token (--token-file); or pass --insecure"));
}

absl::StatusOr<Endpoint> DialingEndpoint(std::string_view address, const SecurityFlags& flags) {
  WL_ASSIGN_OR_RETURN(Endpoint endpoint, ReadEndpoint(address, flags));
  if (endpoint.token.empty() || endpoint.tls || flags.insecure || endpoint.address.IsLoopback()) {
    return endpoint;
  }
  return absl::InvalidArgumentError(
      absl::StrCat("the token would go to ", endpoint.address.ToString(),
                   " unencrypted; give --tls-ca or --tls, or pass --insecure"));
}

}  // namespace weightlift
