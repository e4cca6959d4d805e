#include "transport/grpc/pinned_tls.h"

#include <grpcpp/security/tls_credentials_options.h>

#include <functional>
#include <utility>
#include <vector>

namespace weightlift {
namespace {

namespace tls = grpc::experimental;

// A certificate verifier that accepts only the certificate with one SHA-256 pin.
class PinVerifier final : public tls::ExternalCertificateVerifier {
 public:
  explicit PinVerifier(std::string pin) : pin_(std::move(pin)) {}

  bool Verify(tls::TlsCustomVerificationCheckRequest* request,
              std::function<void(grpc::Status)> /*later*/, grpc::Status* verdict) override {
    const grpc::string_ref shown = request->peer_cert();
    if (shown.empty() || PinOf({shown.data(), shown.size()}) != pin_) {
      *verdict = {grpc::UNAUTHENTICATED, "its certificate is not the one that the peer published"};
    }
    return true;
  }
  void Cancel(tls::TlsCustomVerificationCheckRequest* /*request*/) override {}

 private:
  std::string pin_;
};

}  // namespace

std::shared_ptr<grpc::ChannelCredentials> PinnedCredentials(const TlsIdentity& own,
                                                            const std::string& pin) {
  tls::TlsChannelCredentialsOptions options;
  // No authority is consulted, but without one gRPC would load all of the system's.
  options.set_certificate_provider(std::make_shared<tls::StaticDataCertificateProvider>(
      own.certificate, std::vector<tls::IdentityKeyCertPair>{{own.key, own.certificate}}));
  options.watch_root_certs();
  options.watch_identity_key_cert_pairs();
  options.set_verify_server_certs(false);
  options.set_check_call_host(false);
  options.set_min_tls_version(TLS1_3);
  options.set_certificate_verifier(tls::ExternalCertificateVerifier::Create<PinVerifier>(pin));
  return tls::TlsCredentials(options);
}

}  // namespace weightlift
