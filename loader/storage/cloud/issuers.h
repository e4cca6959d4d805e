// Dealing with the services and files that credentials come from. No error holds their contents.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "loader/storage/http/http.h"

namespace weightlift {

using FormFields = std::vector<std::pair<std::string, std::string>>;

// "a=1&b=2", without the fields that are empty.
std::string EncodeForm(const FormFields& fields);

// A POST of a form. It follows no redirect, since its body is secret.
HttpRequest PostForm(std::string url, const FormFields& fields);

// Fetches from a metadata service of this machine or its host, with no proxy and `timeout` for each
// try. UNAVAILABLE if all tries meet silence or a transient fault.
absl::StatusOr<HttpResponse> FetchMetadata(HttpRequest request, absl::Duration timeout, int tries);

// "HTTP 403, AccessDenied". Servers echo secrets, so `code` is left out unless it looks like one.
std::string DescribeAnswer(const HttpResponse& response, std::string_view code);

// The error for a service that gave no credentials. It blames the clock if that is far off.
absl::Status IssuerRefused(std::string_view issuer, const HttpResponse& response,
                           std::string_view code);

// The file's contents, without the white space around them. An error if that leaves nothing.
absl::StatusOr<std::string> ReadTokenFile(const std::string& path);

// Whether `path` exists. False also behind a folder that this user may not enter, as HOME often is
// in a container.
bool IsThere(const std::string& path);

bool FitsInHeader(std::string_view value);

// Reads RFC 3339.
absl::StatusOr<absl::Time> ParseExpiry(const std::string& text);

// A DMI field of this machine, such as "sys_vendor". Empty if there is none.
std::string FirmwareFact(std::string_view name);

// The value of an endpoint setting with no final slash, if it is an http(s) address of a host.
absl::StatusOr<std::string> CheckEndpoint(std::string_view url, std::string_view setting);

}  // namespace weightlift
