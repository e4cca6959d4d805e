#include <unistd.h>

#include <initializer_list>

#include "loader/base/machine.h"
#include "loader/remote/http_try.h"

namespace weightlift {
namespace {

std::string FirstVariable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (std::string value = EnvironmentVariable(name); !value.empty()) return value;
  }
  return "";
}

// The path that libcurl was built with is that of the machine that built it.
std::string SystemBundle() {
  for (const char* path : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
                           "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"}) {
    if (access(path, R_OK) == 0) return path;
  }
  return "";
}

}  // namespace

HttpSettings HttpSettings::FromEnvironment() {
  HttpSettings settings = {
      .http_proxy = FirstVariable({"http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"}),
      .https_proxy = FirstVariable({"https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"}),
      .no_proxy = FirstVariable({"no_proxy", "NO_PROXY"}),
      .ca_file = FirstVariable({"CURL_CA_BUNDLE", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"})};
  if (settings.ca_file.empty()) settings.ca_folder = EnvironmentVariable("SSL_CERT_DIR");
  if (settings.ca_file.empty() && settings.ca_folder.empty()) settings.ca_file = SystemBundle();
  return settings;
}

}  // namespace weightlift
