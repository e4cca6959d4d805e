#include <unistd.h>

#include "loader/storage/http/http_try.h"
#include "loader/storage/http/variables.h"

namespace weightlift {
namespace {

// The path that libcurl was built with is that of the machine that built it.
const char* FindSystemBundle() {
  for (const char* path : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
                           "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"}) {
    if (access(path, R_OK) == 0) return path;
  }
  return "";
}

}  // namespace

HttpSettings HttpSettings::FromEnvironment() {
  static const char* const system_bundle = FindSystemBundle();
  const Variables variables = Variables::OfThisProcess();
  HttpSettings settings = {
      .http_proxy = variables.First({"http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"}),
      .https_proxy = variables.First({"https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"}),
      .no_proxy = variables.First({"no_proxy", "NO_PROXY"}),
      .ca_file = variables.First({"CURL_CA_BUNDLE", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"})};
  if (settings.ca_file.empty()) settings.ca_folder = variables["SSL_CERT_DIR"];
  if (settings.ca_file.empty() && settings.ca_folder.empty()) settings.ca_file = system_bundle;
  return settings;
}

}  // namespace weightlift
