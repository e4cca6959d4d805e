#include "loader/storage/cloud/jwt.h"

#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/pem.h>

#include <memory>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "base/fork_lock.h"
#include "base/json_tree.h"

namespace weightlift {

absl::StatusOr<std::string> SignJwt(std::string_view claims, std::string_view key,
                                    std::string_view key_id) {
  const std::string header =
      absl::StrCat(R"({"alg":"RS256","typ":"JWT")",
                   key_id.empty() ? "" : R"(,"kid":)" + JsonString(key_id), "}");
  const std::string text =
      absl::StrCat(absl::WebSafeBase64Escape(header), ".", absl::WebSafeBase64Escape(claims));

  const ForkLock openssl;
  const std::unique_ptr<BIO, decltype(&BIO_free)> pem(BIO_new_mem_buf(key.data(), key.size()),
                                                      BIO_free);
  // Without this, OpenSSL would ask on the terminal for the password of an encrypted key.
  const auto no_password = [](char*, int, int, void*) { return -1; };
  const std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)> rsa(
      PEM_read_bio_PrivateKey(pem.get(), nullptr, no_password, nullptr), EVP_PKEY_free);
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context(EVP_MD_CTX_new(),
                                                                        EVP_MD_CTX_free);
  if (rsa != nullptr && context != nullptr && EVP_PKEY_is_a(rsa.get(), "RSA") == 1) {
    size_t size = EVP_PKEY_get_size(rsa.get());
    std::string signature(size, '\0');
    if (EVP_DigestSignInit(context.get(), nullptr, EVP_sha256(), nullptr, rsa.get()) == 1 &&
        EVP_DigestSign(context.get(), reinterpret_cast<unsigned char*>(signature.data()), &size,
                       reinterpret_cast<const unsigned char*>(text.data()), text.size()) == 1) {
      signature.resize(size);
      return absl::StrCat(text, ".", absl::WebSafeBase64Escape(signature));
    }
  }
  ERR_clear_error();  // Or this thread's next TLS call would take it for its own.
  return absl::InvalidArgumentError("its private_key is not an RSA key in PEM");
}

}  // namespace weightlift
