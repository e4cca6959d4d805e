#include "loader/storage/s3/aws_settings.h"

#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/encoding.h"
#include "base/small_file.h"
#include "base/status.h"
#include "loader/checkpoint/messages.h"
#include "loader/storage/cloud/issuers.h"
#include "re2/re2.h"

namespace weightlift {
namespace {

std::string_view DomainOf(std::string_view region) {
  if (region.starts_with("cn-")) return "amazonaws.com.cn";
  return region.starts_with("eusc-") ? "amazonaws.eu" : "amazonaws.com";
}

// A section's key, such as "profile dev". The credentials file has only profiles, and omits the
// word.
std::string SectionKey(std::string_view title, bool is_config) {
  title = absl::StripAsciiWhitespace(title);
  if (!is_config || title == "default") return absl::StrCat("profile ", title);
  std::string kind;
  std::string name;
  if (!RE2::FullMatch(title, R"re((\S+)\s+["']?(.*?)["']?)re", &kind, &name)) return "";
  return absl::StrCat(kind, " ", name);
}

}  // namespace

bool IsRegionName(std::string_view name) { return RE2::FullMatch(name, R"([\w-]{1,40})"); }

std::string AwsProfile::operator[](std::string_view key) const {
  const auto found = values.find(key);
  return found == values.end() ? "" : found->second;
}

absl::StatusOr<AwsSettings> AwsSettings::Read(const Variables& variables) {
  AwsSettings settings(variables);
  const auto path = [&](std::string_view variable, std::string_view usual) {
    return variables.Expand(variables[variable].empty() ? std::string(usual) : variables[variable]);
  };
  WL_RETURN_IF_ERROR(settings.ReadFile(path("AWS_CONFIG_FILE", "~/.aws/config"), true));
  WL_RETURN_IF_ERROR(
      settings.ReadFile(path("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"), false));
  const std::string name = variables.First({"AWS_PROFILE", "AWS_DEFAULT_PROFILE"});
  if (name.empty() || name == "default") {
    settings.profile_ = settings.Profile("default").value_or(AwsProfile{.name = "default"});
  } else {
    WL_ASSIGN_OR_RETURN(settings.profile_, settings.Profile(name));
  }
  settings.region_ = variables["AWS_REGION"];
  if (settings.region_.empty()) settings.region_ = settings.Get("AWS_DEFAULT_REGION", "region");
  if (!settings.region_.empty() && !IsRegionName(settings.region_)) {
    return Refusal(Quote(settings.region_), " is not the name of a region; check AWS_REGION");
  }
  WL_ASSIGN_OR_RETURN(settings.s3_endpoint_, settings.Endpoint("s3"));
  return settings;
}

absl::Status AwsSettings::ReadFile(const std::string& path, bool is_config) {
  if (!IsThere(path)) return absl::OkStatus();
  absl::StatusOr<std::string> text = ReadSmallFile(path);
  if (text.ok()) text = DecodeText(*std::move(text));
  if (!text.ok()) return Annotate(text.status(), "cannot read " + Printable(path));
  AwsProfile* section = nullptr;
  std::string parent;  // The setting that deeper lines belong to.
  size_t parent_indent = 0;
  int number = 0;
  for (const std::string_view raw : absl::StrSplit(*text, '\n')) {
    ++number;
    const std::string_view line = absl::StripAsciiWhitespace(raw);
    if (line.empty() || line[0] == '#' || line[0] == ';') continue;
    if (const size_t end = line.find(']'); line[0] == '[' && end != std::string_view::npos) {
      section = &sections_[SectionKey(line.substr(1, end - 1), is_config)];
      parent.clear();
      continue;
    }
    const size_t indent = line.data() - raw.data();
    const bool nested = !parent.empty() && indent > parent_indent;
    const size_t sign = line.find_first_of("=:");
    if (sign == std::string_view::npos && nested) continue;
    if (sign == std::string_view::npos || section == nullptr) {
      return Refusal("line ", number, " of ", Printable(path),
                     " is neither a [section] nor a setting in one");
    }
    const std::string key = absl::AsciiStrToLower(absl::StripAsciiWhitespace(line.substr(0, sign)));
    section->values[nested ? absl::StrCat(parent, ".", key) : key] =
        absl::StripAsciiWhitespace(line.substr(sign + 1));
    if (!nested) {
      parent = key;
      parent_indent = indent;
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<AwsProfile> AwsSettings::Profile(const std::string& name) const {
  const auto found = sections_.find("profile " + name);
  if (found == sections_.end()) {
    return Refusal("the AWS profile ", Quote(name),
                   " is in neither the config file nor the credentials file");
  }
  return AwsProfile{.name = name, .values = found->second.values};
}

absl::StatusOr<AwsProfile> AwsSettings::SsoSession(const std::string& name) const {
  const auto found = sections_.find("sso-session " + name);
  if (found != sections_.end()) return found->second;
  return Refusal("the AWS config file has no section [sso-session ", Printable(name), "]");
}

std::string AwsSettings::Get(std::string_view variable, std::string_view key) const {
  const std::string value = variables_[variable];
  return value.empty() ? profile_[key] : value;
}

absl::StatusOr<std::string> AwsSettings::Endpoint(std::string_view service) const {
  if (absl::EqualsIgnoreCase(
          Get("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "ignore_configured_endpoint_urls"), "true")) {
    return "";
  }
  const std::string own = "AWS_ENDPOINT_URL_" + absl::AsciiStrToUpper(service);
  for (const std::string& name : {own, std::string("AWS_ENDPOINT_URL")}) {
    if (!variables_[name].empty()) return CheckEndpoint(variables_[name], name);
  }
  std::string url;
  if (const std::string name = profile_["services"]; !name.empty()) {
    const auto services = sections_.find("services " + name);
    if (services == sections_.end()) {
      return Refusal("the AWS config file has no section [services ", Printable(name), "]");
    }
    url = services->second[absl::StrCat(service, ".endpoint_url")];
  }
  if (url.empty()) url = profile_["endpoint_url"];
  if (url.empty()) return url;
  return CheckEndpoint(url, "the endpoint_url of the AWS profile " + Quote(profile_.name));
}

std::string AwsSettings::BucketUrl(const std::string& bucket, const std::string& region) const {
  std::string url =
      has_s3_endpoint() ? s3_endpoint_ : absl::StrCat("https://s3.", region, ".", DomainOf(region));
  const std::string style = profile_["s3.addressing_style"];
  // A bucket whose name has dots goes in the path, since no certificate would cover it as a host.
  const bool hosted = (style == "virtual" || (style != "path" && !has_s3_endpoint())) &&
                      RE2::FullMatch(bucket, "[a-z0-9][a-z0-9-]{1,61}[a-z0-9]");
  if (!hosted) return absl::StrCat(url, "/", bucket);
  return url.insert(url.find("://") + 3, bucket + ".");
}

absl::StatusOr<std::string> AwsSettings::ServiceUrl(std::string_view service, std::string_view host,
                                                    const std::string& region) const {
  WL_ASSIGN_OR_RETURN(std::string url, Endpoint(service));
  if (!url.empty()) return url;
  return absl::StrCat("https://", host, ".", region, region.empty() ? "" : ".", DomainOf(region));
}

absl::StatusOr<std::string> AwsSettings::StsUrl() const {
  WL_ASSIGN_OR_RETURN(const std::string url, ServiceUrl("sts", "sts", region_));
  return url + "/";
}

absl::StatusOr<std::string> AwsSettings::ContainerUrl() const {
  if (const std::string path = variables_["AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"];
      !path.empty()) {
    return absl::StrCat("http://169.254.170.2/", absl::StripPrefix(path, "/"));
  }
  std::string url = variables_["AWS_CONTAINER_CREDENTIALS_FULL_URI"];
  const RE2 nearby(R"(http://(localhost|127(\.\d{1,3}){3}|169\.254\.170\.23?|)"
                   R"(\[::1\]|\[fd00:ec2::23\])(:\d+)?(/.*)?)");
  if (url.empty() || url.starts_with("https://") || RE2::FullMatch(url, nearby)) return url;
  return Refusal(
      "AWS_CONTAINER_CREDENTIALS_FULL_URI must be https, or name loopback or the agent of ECS or "
      "EKS");
}

absl::StatusOr<std::string> AwsSettings::InstanceMetadataUrl(bool on_ec2) const {
  if (variables_.IsTrue("AWS_EC2_METADATA_DISABLED")) return "";
  const std::string url = Get("AWS_EC2_METADATA_SERVICE_ENDPOINT", "ec2_metadata_service_endpoint");
  if (!url.empty()) return CheckEndpoint(url, "AWS_EC2_METADATA_SERVICE_ENDPOINT");
  if (!on_ec2) return "";
  const std::string mode =
      Get("AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE", "ec2_metadata_service_endpoint_mode");
  return absl::EqualsIgnoreCase(mode, "ipv6") ? "http://[fd00:ec2::254]" : "http://169.254.169.254";
}

}  // namespace weightlift
