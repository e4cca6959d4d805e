#include "worker/transport/peer_address.h"

#include <openssl/crypto.h>
#include <openssl/ec.h>
#include <openssl/pem.h>
#include <openssl/rand.h>
#include <openssl/sha.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <memory>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "loader/base/machine.h"

namespace weightlift {
namespace {

constexpr std::string_view kVersion = "peer1";

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

std::string Hex(const unsigned char* bytes, size_t size) {
  return absl::BytesToHexString({reinterpret_cast<const char*>(bytes), size});
}

std::string TextOf(BIO* memory) {
  char* text = nullptr;
  const size_t size = BIO_get_mem_data(memory, &text);
  return {text, size};
}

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
  CHECK_EQ(RAND_bytes(bytes.data(), bytes.size()), 1);
  return Hex(bytes.data(), bytes.size());
}

bool IsSameSecret(std::string_view a, std::string_view b) {
  return a.size() == b.size() && CRYPTO_memcmp(a.data(), b.data(), a.size()) == 0;
}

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
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  if (!x509 || X509_digest(x509.get(), EVP_sha256(), digest.data(), nullptr) != 1) return "";
  return Hex(digest.data(), digest.size());
}

}  // namespace weightlift
