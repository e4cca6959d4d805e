// Throw-away certificates, which peers trust by their pin and not by an authority.
#pragma once

#include <openssl/types.h>

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace weightlift {

// A key and a certificate that it has signed itself, in PEM.
struct TlsIdentity {
  static absl::StatusOr<TlsIdentity> New();

  std::string key;
  std::string certificate;
};

// The certificate's pin: its SHA-256, in hexadecimal. Empty if `certificate` is not one.
std::string PinOf(std::string_view certificate);
std::string PinOf(const X509* certificate);

}  // namespace weightlift
