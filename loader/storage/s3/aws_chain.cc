#include "loader/storage/s3/aws_chain.h"

#include <utility>

#include "absl/strings/match.h"
#include "base/status.h"
#include "loader/checkpoint/messages.h"
#include "loader/storage/cloud/issuers.h"
#include "loader/storage/s3/aws_sso.h"

namespace weightlift {
namespace {

constexpr int kMaxRolesInChain = 8;
constexpr std::string_view kExportCure =
    "; point credential_process of another profile at `aws configure export-credentials`";

absl::StatusOr<AwsKeys> From(std::string origin, absl::StatusOr<AwsKeys> keys) {
  if (!keys.ok()) return Annotate(keys.status(), "cannot get " + origin);
  if (keys->key_id.empty() || keys->secret.empty()) {
    return Refusal(origin, " are incomplete: both the key's id and its secret are needed");
  }
  if (!FitsInHeader(keys->key_id + keys->secret + keys->session_token)) {
    return Refusal(origin, " have a line break or another character that no key has");
  }
  keys->origin = std::move(origin);
  return keys;
}

std::string Of(const AwsProfile& profile) { return " of the AWS profile " + Quote(profile.name); }

bool HasKeys(const AwsProfile& profile) {
  return !profile["aws_access_key_id"].empty() || !profile["aws_secret_access_key"].empty();
}

absl::StatusOr<AwsKeys> StoredKeys(const AwsProfile& profile) {
  return From("the keys" + Of(profile), AwsKeys{.key_id = profile["aws_access_key_id"],
                                                .secret = profile["aws_secret_access_key"],
                                                .session_token = profile["aws_session_token"]});
}

// AWS's credential provider chain. Each source gives anonymous keys if it is not set up.
class KeyChain {
 public:
  explicit KeyChain(const AwsSettings& settings)
      : settings_(settings), variables_(settings.variables()) {}

  absl::StatusOr<AwsKeys> Find() const {
    absl::StatusOr<AwsKeys> keys;
    for (const auto source : {&KeyChain::FromVariables, &KeyChain::FromChosenProfile,
                              &KeyChain::FromContainer, &KeyChain::FromInstanceIfAny}) {
      keys = (this->*source)();
      if (!keys.ok() || !keys->anonymous()) break;
    }
    return keys;
  }

 private:
  absl::StatusOr<AwsKeys> FromVariables() const {
    AwsKeys keys = {.key_id = variables_["AWS_ACCESS_KEY_ID"],
                    .secret = variables_["AWS_SECRET_ACCESS_KEY"],
                    .session_token = variables_.First({"AWS_SESSION_TOKEN", "AWS_SECURITY_TOKEN"})};
    if (keys.key_id.empty() && keys.secret.empty()) return AwsKeys();
    return From("the keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY", std::move(keys));
  }

  absl::StatusOr<AwsKeys> FromChosenProfile() const {
    const AwsProfile& profile = settings_.profile();
    const std::string file =
        settings_.Get("AWS_WEB_IDENTITY_TOKEN_FILE", "web_identity_token_file");
    if (file.empty() || !profile["source_profile"].empty() ||
        !profile["credential_source"].empty()) {
      return FromProfile(profile, 0);
    }
    return FromWebIdentity(
        {.arn = settings_.Get("AWS_ROLE_ARN", "role_arn"),
         .session_name = settings_.Get("AWS_ROLE_SESSION_NAME", "role_session_name")},
        file);
  }

  absl::StatusOr<AwsKeys> FromWebIdentity(const AwsRole& role, const std::string& file) const {
    if (role.arn.empty()) {
      return Refusal("a web identity token file is set, but neither AWS_ROLE_ARN nor role_arn");
    }
    return From("the web identity's keys for " + Printable(role.arn),
                AssumeRoleWithWebIdentity(settings_, role, file));
  }

  absl::StatusOr<AwsKeys> FromProfile(const AwsProfile& profile, int depth) const {
    if (depth > 0 && HasKeys(profile)) return StoredKeys(profile);
    if (!profile["role_arn"].empty()) return FromRole(profile, depth);
    // Tools that export a sign-in's keys leave its settings beside them.
    if (HasKeys(profile)) return StoredKeys(profile);
    if (const std::string command = profile["credential_process"]; !command.empty()) {
      return From("the keys from credential_process" + Of(profile),
                  KeysFromProcess(variables_, command));
    }
    if (!profile["sso_session"].empty() || !profile["sso_start_url"].empty()) {
      return From("the SSO keys" + Of(profile), KeysFromSso(settings_, profile));
    }
    if (!profile["login_session"].empty()) {
      return Refusal("the login_session", Of(profile), " is not supported", kExportCure);
    }
    return AwsKeys();
  }

  absl::StatusOr<AwsKeys> FromRole(const AwsProfile& profile, int depth) const {
    AwsRole role = {.arn = profile["role_arn"], .session_name = profile["role_session_name"]};
    if (const std::string file = profile["web_identity_token_file"]; !file.empty()) {
      return FromWebIdentity(role, file);
    }
    if (!profile["mfa_serial"].empty()) {
      return Refusal("the mfa_serial", Of(profile), " is not supported", kExportCure);
    }
    role.external_id = profile["external_id"];
    role.seconds = profile["duration_seconds"];
    WL_ASSIGN_OR_RETURN(const AwsKeys source, SourceOfRole(profile, depth));
    if (source.anonymous()) {
      return Refusal("the role_arn", Of(profile),
                     " needs a source_profile or credential_source that has credentials, or a "
                     "web_identity_token_file");
    }
    return From(absl::StrCat("the keys for ", Printable(role.arn), Of(profile)),
                AssumeRole(settings_, role, source));
  }

  absl::StatusOr<AwsKeys> SourceOfRole(const AwsProfile& profile, int depth) const {
    if (const std::string name = profile["source_profile"]; !name.empty()) {
      if (depth == kMaxRolesInChain) return Refusal("the source_profile", Of(profile), " loops");
      WL_ASSIGN_OR_RETURN(const AwsProfile source, settings_.Profile(name));
      return FromProfile(source, depth + 1);
    }
    const std::string source = profile["credential_source"];
    if (absl::EqualsIgnoreCase(source, "Environment")) return FromVariables();
    if (absl::EqualsIgnoreCase(source, "EcsContainer")) return FromContainer();
    if (absl::EqualsIgnoreCase(source, "Ec2InstanceMetadata")) return FromInstance(/*needed=*/true);
    return AwsKeys();
  }

  absl::StatusOr<AwsKeys> FromContainer() const {
    WL_ASSIGN_OR_RETURN(const std::string url, settings_.ContainerUrl());
    if (url.empty()) return AwsKeys();
    return From("the keys from the container endpoint", KeysFromContainer(variables_, url));
  }

  absl::StatusOr<AwsKeys> FromInstanceIfAny() const {
    absl::StatusOr<AwsKeys> keys = FromInstance(/*needed=*/false);
    if (!absl::IsUnavailable(keys.status())) return keys;
    AwsKeys none;
    none.remark = keys.status().message();
    none.unanswered = true;
    return none;
  }

  absl::StatusOr<AwsKeys> FromInstance(bool needed) const {
    // The second is how the older, Xen machines tell.
    const bool on_ec2 = FirmwareFact("sys_vendor") == "Amazon EC2" ||
                        absl::StrContains(FirmwareFact("bios_version"), "amazon");
    WL_ASSIGN_OR_RETURN(const std::string url, settings_.InstanceMetadataUrl(on_ec2));
    if (url.empty()) return AwsKeys();
    absl::StatusOr<AwsKeys> keys = KeysFromInstance(url, needed);
    if (!absl::IsNotFound(keys.status())) {
      return From("the keys of the EC2 instance's role", std::move(keys));
    }
    AwsKeys none;
    none.remark = keys.status().message();
    return none;
  }

  const AwsSettings& settings_;
  const Variables& variables_;
};

}  // namespace

absl::StatusOr<AwsKeys> FindAwsKeys(const AwsSettings& settings) {
  return KeyChain(settings).Find();
}

}  // namespace weightlift
