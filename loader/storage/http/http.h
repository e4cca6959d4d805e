// HTTP for the drivers of object stores. No error message holds a header, a body or a query.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace weightlift {

// The keys and scope that sign a request with AWS Signature Version 4. A session token is a header
// like any other.
struct AwsSigning {
  std::string key_id;
  std::string secret;
  std::string region;
  std::string service = "s3";
};

struct HttpResponse;

// An HTTP request, with its rules for redirects, retries and the size of the response.
struct HttpRequest {
  std::string method = "GET";
  // Percent-encoded.
  std::string url;
  // Like the signature, they go only to the scheme, host and port of `url`.
  std::vector<std::pair<std::string, std::string>> headers;
  std::string body;
  std::optional<AwsSigning> signing;
  bool follow_redirects = true;
  // Whether the server is a store's endpoint, chosen by this process's environment and not by a
  // checkpoint's address.
  bool to_store = false;
  // For a service that may not be there at all: no proxy, one try, and this long for it.
  std::optional<absl::Duration> probe;
  // A CA bundle to trust in place of the default.
  std::string ca_file;
  // A byte range, as in "0-99". Unlike a header, it follows every redirect.
  std::string range;
  // A longer body is an error, or with `cut_body` is cut to this length.
  uint64_t max_body_bytes = uint64_t{64} << 20;
  bool cut_body = false;
  // Appended to the error if the request is given up because of a rate limit (HTTP 429).
  std::string advice_if_limited;
  // For a service that reports some transient faults with a status such as 400. It is given each
  // error response, and returns the fault's code if the request is to be retried, or else nothing.
  // The code goes into messages.
  std::string (*transient_code)(const HttpResponse&) = nullptr;
};

// An HTTP response.
struct HttpResponse {
  int status = 0;
  // With lower-case names.
  std::map<std::string, std::string> headers;
  std::string body;
  // The URL that answered, after any redirects. It may hold secrets.
  std::string url;

  // Empty if the header is absent.
  std::string Header(const std::string& name) const {
    const auto found = headers.find(name);
    return found == headers.end() ? "" : found->second;
  }
};

// Makes a small request, over a connection that the process reuses. It retries as reads do, and
// returns any other response, whatever its status. UNAVAILABLE once it gives up. Thread-safe.
absl::StatusOr<HttpResponse> Fetch(const HttpRequest& request);

// Escapes all but the unreserved characters and, with `keep_slashes`, slashes.
std::string PercentEncode(std::string_view text, bool keep_slashes);

}  // namespace weightlift
