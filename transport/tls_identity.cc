#include "transport/tls_identity.h"

#include <openssl/ec.h>
#include <openssl/pem.h>
#include <openssl/sha.h>

#include <array>
#include <memory>

#include "absl/strings/escaping.h"

namespace weightlift {
namespace {

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

std::string TextOf(BIO* memory) {
  char* text = nullptr;
  const size_t size = BIO_get_mem_data(memory, &text);
  return {text, size};
}

}  // namespace

absl::StatusOr<TlsIdentity> TlsIdentity::New() {
  const Owned<EVP_PKEY> key(EVP_EC_gen("P-256"), EVP_PKEY_free);
  const Owned<X509> certificate(X509_new(), X509_free);
  const Owned<X509_NAME> name(X509_NAME_new(), X509_NAME_free);
  const Owned<BIO> key_text(BIO_new(BIO_s_mem()), BIO_vfree);
  const Owned<BIO> text(BIO_new(BIO_s_mem()), BIO_vfree);
  X509* x509 = certificate.get();
  // Peers go by the pin alone, so neither the name nor the dates matter.
  const bool made =
      key && certificate && name && key_text && text && X509_set_version(x509, X509_VERSION_3) &&
      ASN1_INTEGER_set(X509_get_serialNumber(x509), 1) &&
      X509_NAME_add_entry_by_txt(name.get(), "CN", MBSTRING_ASC,
                                 reinterpret_cast<const unsigned char*>("weightlift"), -1, -1, 0) &&
      X509_set_subject_name(x509, name.get()) && X509_set_issuer_name(x509, name.get()) &&
      ASN1_TIME_set_string(X509_getm_notBefore(x509), "700101000000Z") &&
      ASN1_TIME_set_string(X509_getm_notAfter(x509), "99991231235959Z") &&
      X509_set_pubkey(x509, key.get()) && X509_sign(x509, key.get(), EVP_sha256()) &&
      PEM_write_bio_PrivateKey(key_text.get(), key.get(), nullptr, nullptr, 0, nullptr, nullptr) &&
      PEM_write_bio_X509(text.get(), x509);
  if (!made) return absl::InternalError("OpenSSL cannot make a certificate for the peers");
  return TlsIdentity{.key = TextOf(key_text.get()), .certificate = TextOf(text.get())};
}

std::string PinOf(std::string_view certificate) {
  const Owned<BIO> text(BIO_new_mem_buf(certificate.data(), static_cast<int>(certificate.size())),
                        BIO_vfree);
  if (!text) return "";
  const Owned<X509> x509(PEM_read_bio_X509(text.get(), nullptr, nullptr, nullptr), X509_free);
  return PinOf(x509.get());
}

std::string PinOf(const X509* certificate) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  if (certificate == nullptr || X509_digest(certificate, EVP_sha256(), digest.data(), nullptr) != 1)
    return "";
  return absl::BytesToHexString({reinterpret_cast<const char*>(digest.data()), digest.size()});
}

}  // namespace weightlift
