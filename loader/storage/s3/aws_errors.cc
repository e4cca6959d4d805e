#include "loader/storage/s3/aws_errors.h"

#include <algorithm>
#include <array>
#include <pugixml.hpp>
#include <string_view>

#include "base/json_tree.h"

namespace weightlift {
namespace {

constexpr auto kTransientCodes = std::to_array<std::string_view>(
    {"BandwidthLimitExceeded", "EC2ThrottledException", "IDPCommunicationError",
     "LimitExceededException", "PriorRequestNotComplete", "RequestLimitExceeded",
     "RequestThrottled", "RequestThrottledException", "RequestTimeout", "RequestTimeoutException",
     "SlowDown", "ThrottledException", "Throttling", "ThrottlingException",
     "TooManyRequestsException"});

std::string ErrorCodeIn(const std::string& body) {
  if (pugi::xml_document xml; xml.load_buffer(body.data(), body.size())) {
    // S3's document is the error, and that of STS holds it.
    const pugi::xml_node root = xml.document_element();
    return (root.child("Error").empty() ? root : root.child("Error")).child_value("Code");
  }
  const JsonTree json = ParseJsonTree(body).value_or(JsonTree());
  return json[json["Code"].present() ? "Code" : "code"].text;
}

}  // namespace

std::string TransientAwsCode(const HttpResponse& response) {
  const std::string code = ErrorCodeIn(response.body);
  return std::ranges::count(kTransientCodes, code) > 0 ? code : "";
}

}  // namespace weightlift
