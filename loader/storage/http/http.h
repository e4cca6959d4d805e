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

// For Signature Version 4. A session token is a header like any other.
struct AwsSigning {
  std::string key_id;
  std::string secret;
  std::string region;
  std::string service = "s3";
};

struct HttpRequest {
  std::string method = "GET";
  // Percent-encoded.
  std::string url;
  // Like the signature, they go only to the scheme, host and port of `url`.
  std::vector<std::pair<std::string, std::string>> headers;
  std::string body;
  std::optional<AwsSigning> signing;
  bool follow_redirects = true;
  // Its server is the endpoint of a store, which this process's environment chose, and no address.
  bool to_store = false;
  // For a service that may not be there at all: no proxy, one try, and this long for it.
  std::optional<absl::Duration> probe;
  // In place of the usual authorities.
  std::string ca_file;
  // As in "0-99". Unlike a header, it follows every redirect.
  std::string range;
  // A longer body is an error, or with `cut_body` is cut to this length.
  uint64_t max_body_bytes = uint64_t{64} << 20;
  bool cut_body = false;
  // Ends the error if it is given up because the server says that it is asked too often.
  std::string advice_if_limited;
};

struct HttpResponse {
  int status = 0;
  // With lower-case names.
  std::map<std::string, std::string> headers;
  std::string body;
  // Who gave it, after any redirects. It may hold secrets.
  std::string url;

  // Empty if it is not there.
  std::string Header(const std::string& name) const {
    const auto found = headers.find(name);
    return found == headers.end() ? "" : found->second;
  }
};

// A small exchange, over a connection that the process reuses. It retries as reads do, and returns
// any other response, whatever its status. UNAVAILABLE once it gives up. Thread-safe.
absl::StatusOr<HttpResponse> Fetch(const HttpRequest& request);

// Leaves only the unreserved characters, and with `keep_slashes` those too.
std::string PercentEncode(std::string_view text, bool keep_slashes);

}  // namespace weightlift
