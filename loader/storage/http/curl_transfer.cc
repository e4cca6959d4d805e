#include "loader/storage/http/curl_transfer.h"

#include <sys/socket.h>

#include <algorithm>
#include <cstdint>
#include <utility>

#include "absl/log/check.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "base/units.h"
#include "loader/storage/http/redirect_policy.h"

namespace weightlift {
namespace {

// Few system calls, yet the bytes are still in the core's cache when they are copied on.
constexpr int64_t kReceiveBytes = 512 * kKiB;
constexpr int64_t kFirstConnectSeconds = 7;
constexpr int64_t kConnectSeconds = 20;
// A try has stalled when it stays below this rate for this long.
constexpr int64_t kStalledBytesPerSecond = 64;
constexpr int64_t kStalledSeconds = 20;
// How much of an error response's body is kept.
constexpr uint64_t kMaxErrorBytes = kMiB;

bool IsAboutCertificates(CURLcode code) {
  return code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE;
}

bool IsLasting(CURLcode code) {
  return IsAboutCertificates(code) || code == CURLE_URL_MALFORMAT || code == CURLE_NOT_BUILT_IN ||
         code == CURLE_BAD_FUNCTION_ARGUMENT || code == CURLE_TOO_LARGE;
}

}  // namespace

template <typename T>
void CurlTransfer::Set(CURLoption option, T value) {
  const CURLcode code = curl_easy_setopt(handle_.get(), option, value);
  if (code == CURLE_OK) return;
  Accept(absl::InvalidArgumentError(
      absl::StrCat("libcurl refuses its option ", option, ": ", curl_easy_strerror(code))));
}

CurlTransfer::CurlTransfer(std::shared_ptr<HttpTry> attempt) : try_(std::move(attempt)) {
  CHECK(handle_ != nullptr);
  try_->response.url = try_->request.url;
  Set(CURLOPT_NOSIGNAL, 1L);
  Set(CURLOPT_QUICK_EXIT, 1L);  // Giving up does not wait for a name server.
  Set(CURLOPT_ERRORBUFFER, detail_.data());
  Set(CURLOPT_BUFFERSIZE, kReceiveBytes);
  Set(CURLOPT_HEADERDATA, this);
  Set(CURLOPT_WRITEDATA, this);
  Set(
      CURLOPT_HEADERFUNCTION, +[](char* data, size_t, size_t size, void* self) {
        static_cast<CurlTransfer*>(self)->TakeHeader({data, size});
        return size;
      });
  Set(
      CURLOPT_WRITEFUNCTION, +[](char* data, size_t, size_t size, void* self) -> size_t {
        return static_cast<CurlTransfer*>(self)->TakeBody({data, size}) ? size
                                                                        : CURL_WRITEFUNC_ERROR;
      });
  SetRequest();
  SetRoute();
  SetLimit();
}

void CurlTransfer::SetRequest() {
  const HttpRequest& request = try_->request;
  // To an object store, ".." is a name like any other. libcurl would not sign with the option that
  // says so, but does sign an address that was parsed in that way.
  CHECK_EQ(curl_url_set(url_.get(), CURLUPART_URL, request.url.c_str(), CURLU_PATH_AS_IS),
           CURLUE_OK);
  Set(CURLOPT_CURLU, url_.get());
  Set(CURLOPT_PROTOCOLS_STR, "http,https");
  // Stores cap the rate of a connection, and HTTP/2 would put all requests on one.
  Set(CURLOPT_HTTP_VERSION, int64_t{CURL_HTTP_VERSION_1_1});
  Set(CURLOPT_USERAGENT, "weightlift");
  Set(CURLOPT_ACCEPT_ENCODING, "identity");
  Set(CURLOPT_HTTP_CONTENT_DECODING, 0L);
  if (!request.range.empty()) Set(CURLOPT_RANGE, request.range.c_str());
  if (request.method == "HEAD") {
    Set(CURLOPT_NOBODY, 1L);
  } else if (request.method != "GET") {
    Set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(request.body.size()));
    Set(CURLOPT_POSTFIELDS, request.body.data());
    if (request.method != "POST") Set(CURLOPT_CUSTOMREQUEST, request.method.c_str());
  }
  for (const auto& [name, value] : request.headers) AddHeader(name, value);
  if (const std::optional<AwsSigning>& signing = request.signing) {
    Set(CURLOPT_AWS_SIGV4,
        absl::StrCat("aws:amz:", signing->region, ":", signing->service).c_str());
    Set(CURLOPT_USERNAME, signing->key_id.c_str());
    Set(CURLOPT_PASSWORD, signing->secret.c_str());
    const auto is_hash = [](const auto& header) {
      return absl::EqualsIgnoreCase(header.first, "x-amz-content-sha256");
    };
    if (signing->service == "s3" && std::ranges::none_of(request.headers, is_hash)) {
      AddHeader("x-amz-content-sha256", "UNSIGNED-PAYLOAD");
    }
  }
  Set(CURLOPT_HTTPHEADER, headers_.get());
}

void CurlTransfer::AddHeader(const std::string& name, const std::string& value) {
  const std::string line = absl::StrCat(name, ": ", value);
  if (line.find_first_of(std::string_view("\r\n\0", 3)) != std::string::npos) {
    Accept(absl::InvalidArgumentError(absl::StrCat("the value for the header ", Quote(name),
                                                   " has a line break; check the credentials")));
    return;
  }
  headers_.reset(curl_slist_append(headers_.release(), line.c_str()));
  CHECK(headers_ != nullptr);
}

void CurlTransfer::SetRoute() {
  const HttpRequest& request = try_->request;
  const HttpSettings& settings = *try_->settings;
  if (request.probe.has_value()) {
    Set(CURLOPT_TIMEOUT_MS, std::max<int64_t>(1, absl::ToInt64Milliseconds(*request.probe)));
  } else {
    proxy_ = try_->origin.starts_with("https:") ? settings.https_proxy : settings.http_proxy;
  }
  Set(CURLOPT_PROXY, proxy_.c_str());
  Set(CURLOPT_NOPROXY, settings.no_proxy.c_str());
  Set(CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
  Set(CURLOPT_TCP_KEEPALIVE, 1L);
  Set(CURLOPT_CONNECTTIMEOUT, try_->origin_has_answered ? kConnectSeconds : kFirstConnectSeconds);
  Set(CURLOPT_LOW_SPEED_LIMIT, kStalledBytesPerSecond);
  Set(CURLOPT_LOW_SPEED_TIME, kStalledSeconds);

  const std::string& file = request.ca_file.empty() ? settings.ca_file : request.ca_file;
  if (file.empty() && settings.ca_folder.empty()) return;
  // With no folder beside it, a bundle is parsed once and not for each connection.
  const char* bundle = file.empty() ? nullptr : file.c_str();
  const char* folder = file.empty() ? settings.ca_folder.c_str() : nullptr;
  Set(CURLOPT_CAINFO, bundle);
  Set(CURLOPT_CAPATH, folder);
  Set(CURLOPT_PROXY_CAINFO, bundle);
  Set(CURLOPT_PROXY_CAPATH, folder);
}

// A new connection is checked before it is made. One from the cache was made for another request,
// perhaps with a wider limit, so each is checked again before anything is sent.
void CurlTransfer::SetLimit() {
  Set(CURLOPT_OPENSOCKETDATA, this);
  Set(
      CURLOPT_OPENSOCKETFUNCTION,
      +[](void* self, curlsocktype, curl_sockaddr* to) -> curl_socket_t {
        if (!static_cast<CurlTransfer*>(self)->MayConnect(ZoneOf(to->addr))) return CURL_SOCKET_BAD;
        return socket(to->family, to->socktype | SOCK_CLOEXEC, to->protocol);
      });
  Set(CURLOPT_PREREQDATA, this);
  Set(
      // NOLINTNEXTLINE(readability-non-const-parameter): libcurl's type.
      CURLOPT_PREREQFUNCTION, +[](void* self, char* peer, char* own, int, int) {
        return static_cast<CurlTransfer*>(self)->MaySend(peer, own) ? CURL_PREREQFUNC_OK
                                                                    : CURL_PREREQFUNC_ABORT;
      });
}

bool CurlTransfer::UsesProxy() const {
  int64_t used = 0;
  curl_easy_getinfo(handle_.get(), CURLINFO_USED_PROXY, &used);
  return used != 0;
}

bool CurlTransfer::MayConnect(Zone zone) {
  const absl::Status verdict = UsesProxy() ? CheckProxyUse(*try_) : CheckConnection(*try_, zone);
  refusal_.Update(verdict);
  return verdict.ok();
}

bool CurlTransfer::MaySend(const std::string& peer_ip, const std::string& own_ip) {
  // A firewall does not shield this machine's public address from the machine itself.
  const Zone zone =
      std::max(ZoneOfHost(peer_ip), peer_ip == own_ip ? Zone::kPrivate : Zone::kPublic);
  refusal_ = absl::OkStatus();  // That was about another of the name's addresses.
  if (!UsesProxy()) try_->zone = zone;
  return MayConnect(zone);
}

void CurlTransfer::TakeHeader(std::string_view line) {
  HttpResponse& response = try_->response;
  if (body_begun_) return;  // A trailer.
  if (line.starts_with("HTTP/")) {
    response.headers.clear();  // Drops the headers of a 1xx.
    int64_t status = 0;
    curl_easy_getinfo(handle_.get(), CURLINFO_RESPONSE_CODE, &status);
    response.status = static_cast<int>(status);
  } else if (const size_t colon = line.find(':'); colon != std::string_view::npos) {
    response.headers[absl::AsciiStrToLower(line.substr(0, colon))] =
        absl::StripAsciiWhitespace(line.substr(colon + 1));
  }
}

bool CurlTransfer::BeginBody() {
  if (std::exchange(body_begun_, true)) return true;
  to_sink_ = try_->sink != nullptr && try_->response.status / 100 == 2;
  return !to_sink_ || Accept(try_->sink->Begin(try_->response));
}

bool CurlTransfer::TakeBody(std::string_view bytes) {
  if (!BeginBody()) return false;
  if (to_sink_) return Accept(try_->sink->Write(bytes));
  std::string& body = try_->response.body;
  const bool success = try_->response.status / 100 == 2;
  const uint64_t limit = success ? try_->request.max_body_bytes : kMaxErrorBytes;
  const uint64_t room = limit - body.size();
  body += bytes.substr(0, room);
  if (bytes.size() <= room) return true;
  cut_ = !success || try_->request.cut_body;
  if (!cut_) {
    Accept(absl::FailedPreconditionError(
        absl::StrCat("the server's answer is longer than ", FormatBytes(limit))));
  }
  return false;
}

bool CurlTransfer::Accept(absl::Status status) {
  if (status.ok()) return true;
  try_->fault = HttpFault::kPermanent;
  try_->error.Update(std::move(status));
  return false;
}

void CurlTransfer::End(CURLcode code) {
  if (!try_->error.ok() || cut_) return;
  if (code == CURLE_OK) {
    BeginBody();  // An empty body is checked too.
    return;
  }
  if (!Accept(refusal_)) return;
  int64_t tunnel = 0;
  curl_easy_getinfo(handle_.get(), CURLINFO_HTTP_CONNECTCODE, &tunnel);
  if (tunnel == 403 || tunnel == 407) {
    Accept(absl::PermissionDeniedError(absl::StrCat("the proxy refuses to connect to ",
                                                    try_->origin, " (HTTP ", tunnel,
                                                    "); check https_proxy and its password")));
    return;
  }
  // A server that takes the request and then breaks off is there all the same.
  int64_t sent = 0;
  curl_easy_getinfo(handle_.get(), CURLINFO_REQUEST_SIZE, &sent);
  const bool reached = try_->origin_has_answered || (sent > 0 && tunnel < 300);
  try_->fault = IsLasting(code) ? HttpFault::kPermanent
                : reached       ? HttpFault::kBroken
                                : HttpFault::kUnreachable;
  try_->error = absl::UnavailableError(
      absl::StrCat(try_->origin, ": ", Describe(code),
                   tunnel >= 300 ? absl::StrCat(" (the proxy says HTTP ", tunnel, ")") : ""));
}

// libcurl's own details may quote an address or the proxy's password, but not those on TLS.
std::string CurlTransfer::Describe(CURLcode code) const {
  if (IsAboutCertificates(code)) {
    return absl::StrCat("its certificate cannot be verified (", Printable(detail_.data()),
                        "); name a file of authorities to trust in SSL_CERT_FILE or "
                        "CURL_CA_BUNDLE");
  }
  if (code == CURLE_SSL_CONNECT_ERROR) return Printable(detail_.data());
  if (code == CURLE_PARTIAL_FILE) return "the response was cut short";
  std::string text = curl_easy_strerror(code);
  int64_t value = 0;
  curl_easy_getinfo(handle_.get(), CURLINFO_OS_ERRNO, &value);
  if (value != 0) absl::StrAppend(&text, " (", ErrnoText(static_cast<int>(value)), ")");
  if (UsesProxy() || (!proxy_.empty() && try_->settings->no_proxy.empty())) {
    text += ", by way of the proxy that the environment names";
  }
  return text;
}

}  // namespace weightlift
