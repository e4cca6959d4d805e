// What AWS's variables and shared files say. Nothing here contacts a server.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "loader/storage/http/variables.h"

namespace weightlift {

// A section of the shared files. A nested setting is named like "s3.addressing_style".
struct AwsProfile {
  std::string name;
  std::map<std::string, std::string, std::less<>> values;

  // Empty if it is not set.
  std::string operator[](std::string_view key) const;
};

// The AWS configuration, from the environment and the shared config and credentials files.
class AwsSettings {
 public:
  // Reads both files. An error if one is malformed, or lacks the profile that a variable names.
  static absl::StatusOr<AwsSettings> Read(const Variables& variables);

  const Variables& variables() const { return variables_; }
  // The chosen profile, which is empty if there is none.
  const AwsProfile& profile() const { return profile_; }
  absl::StatusOr<AwsProfile> Profile(const std::string& name) const;
  absl::StatusOr<AwsProfile> SsoSession(const std::string& name) const;

  // The variable, or else the profile's setting.
  std::string Get(std::string_view variable, std::string_view key) const;

  // Empty if none was given.
  const std::string& region() const { return region_; }
  std::string ca_file() const { return variables_.Expand(Get("AWS_CA_BUNDLE", "ca_bundle")); }
  bool has_s3_endpoint() const { return !s3_endpoint_.empty(); }

  // The bucket's URL, with no final slash.
  std::string BucketUrl(const std::string& bucket, const std::string& region) const;
  // With no final slash. `service` names it in settings, and `host` starts its name on AWS.
  absl::StatusOr<std::string> ServiceUrl(std::string_view service, std::string_view host,
                                         const std::string& region) const;
  absl::StatusOr<std::string> StsUrl() const;
  // The container credentials endpoint. Empty if no variable names one. Plain HTTP is refused
  // unless it stays on this machine.
  absl::StatusOr<std::string> ContainerUrl() const;
  // The instance metadata service's URL. Empty if it is turned off, or if nothing names it and this
  // is no EC2 machine.
  absl::StatusOr<std::string> InstanceMetadataUrl(bool on_ec2) const;

 private:
  explicit AwsSettings(Variables variables) : variables_(std::move(variables)) {}

  absl::Status ReadFile(const std::string& path, bool is_config);
  // The custom endpoint of `service`. Empty for AWS's own.
  absl::StatusOr<std::string> Endpoint(std::string_view service) const;

  Variables variables_;
  // By "profile NAME", "services NAME" or "sso-session NAME".
  std::map<std::string, AwsProfile> sections_;
  AwsProfile profile_;
  std::string region_;
  std::string s3_endpoint_;
};

// Whether `name` is safe as part of a host's name, and in a message.
bool IsRegionName(std::string_view name);

}  // namespace weightlift
