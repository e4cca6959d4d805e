// How addresses are formed. Nothing here makes a request.
#include "base/testing.h"
#include "loader/storage/cloud/issuers.h"
#include "loader/storage/cloud/program_output.h"
#include "loader/storage/gcs/google_credentials.h"
#include "loader/storage/s3/aws_settings.h"

namespace weightlift {
namespace {

constexpr absl::StatusCode kInvalid = absl::StatusCode::kInvalidArgument;

absl::StatusOr<AwsSettings> Read(Variables::Map variables, std::string_view config = "",
                                 std::string_view credentials = "") {
  const ScratchFolder home;
  home.Write(".aws/config", config);
  home.Write(".aws/credentials", credentials);
  variables["HOME"] = home.path();
  return AwsSettings::Read(Variables(variables));
}

TEST(AwsSettingsTest, PutsTheBucketInTheHostWhereACertificateCoversIt) {
  WL_ASSERT_OK_AND_ASSIGN(const AwsSettings aws, Read({}));
  EXPECT_EQ(aws.BucketUrl("models", "eu-west-1"), "https://models.s3.eu-west-1.amazonaws.com");
  EXPECT_EQ(aws.BucketUrl("a.b", "eu-west-1"), "https://s3.eu-west-1.amazonaws.com/a.b");
  EXPECT_EQ(aws.BucketUrl("Old_one", "us-east-1"), "https://s3.us-east-1.amazonaws.com/Old_one");
  EXPECT_EQ(aws.BucketUrl("models", "cn-north-1"), "https://models.s3.cn-north-1.amazonaws.com.cn");
  EXPECT_EQ(aws.StsUrl().value(), "https://sts.amazonaws.com/");
  EXPECT_EQ(Read({{"AWS_REGION", "eu-west-1"}})->StsUrl().value(),
            "https://sts.eu-west-1.amazonaws.com/");
}

TEST(AwsSettingsTest, TakesTheMostSpecificEndpoint) {
  const std::string general = "[default]\nendpoint_url = http://profile/\n";
  const std::string config =
      general + "services = own\n[services own]\ns3 =\n  endpoint_url = http://section\n";
  const auto url = [](const Variables::Map& variables, std::string_view text) {
    return Read(variables, text)->BucketUrl("models", "r");
  };
  Variables::Map variables;
  EXPECT_EQ(url(variables, general), "http://profile/models");
  EXPECT_EQ(url(variables, general + "s3 =\n addressing_style = virtual"), "http://models.profile");
  EXPECT_EQ(url(variables, config), "http://section/models");
  variables["AWS_ENDPOINT_URL"] = "http://all:1";
  EXPECT_EQ(url(variables, config), "http://all:1/models");
  variables["AWS_ENDPOINT_URL_S3"] = "http://s3";
  EXPECT_EQ(url(variables, config), "http://s3/models");
  EXPECT_EQ(Read(variables)->StsUrl().value(), "http://all:1/");
  variables["AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"] = "true";
  EXPECT_EQ(url(variables, config), "https://models.s3.r.amazonaws.com");
  EXPECT_THAT(Read({{"AWS_ENDPOINT_URL", "host:9000"}}), IsError(kInvalid, "AWS_ENDPOINT_URL"));
}

TEST(AwsSettingsTest, TakesTheRegionFromVariablesFirst) {
  const std::string config = "[default]\nregion = c\n";
  EXPECT_EQ(Read({{"AWS_REGION", "a"}, {"AWS_DEFAULT_REGION", "b"}}, config)->region(), "a");
  EXPECT_EQ(Read({{"AWS_DEFAULT_REGION", "b"}}, config)->region(), "b");
  EXPECT_EQ(Read({}, config)->region(), "c");
  EXPECT_THAT(Read({{"AWS_REGION", "a.example/"}}), IsError(kInvalid, "not the name of a region"));
}

TEST(AwsSettingsTest, MergesBothFiles) {
  WL_ASSERT_OK_AND_ASSIGN(
      const AwsSettings aws,
      Read({{"AWS_PROFILE", "my dev"}},
           "# note\r\n[profile \"my dev\"] ; note\r\n  A = 1\r\n  b=2\r\n[my dev]\nc = 3\n",
           "[my dev]\nb = x=#y\n"));
  EXPECT_THAT(aws.profile().values,
              testing::ElementsAre(testing::Pair("a", "1"), testing::Pair("b", "x=#y")));
  EXPECT_THAT(Read({{"AWS_PROFILE", "other"}}), IsError(kInvalid, "'other' is in neither"));
  EXPECT_THAT(Read({}, "[default]\nstray\n"), IsError(kInvalid, "line 2 of"));
}

TEST(AwsSettingsTest, KeepsPlainContainerEndpointsOnThisMachine) {
  const auto url = [](const std::string& full) {
    return Read({{"AWS_CONTAINER_CREDENTIALS_FULL_URI", full}})->ContainerUrl();
  };
  for (const char* good : {"", "http://127.0.0.1:80/a", "http://169.254.170.23/v1/credentials",
                           "http://[fd00:ec2::23]/v1", "https://agent.invalid/"}) {
    EXPECT_EQ(url(good).value(), good);
  }
  for (const char* bad : {"http://agent.invalid/", "http://127.0.0.1.invalid/",
                          "http://localhost@agent.invalid/", "file:///a"}) {
    EXPECT_THAT(url(bad), IsError(kInvalid, "must be https"));
  }
  EXPECT_EQ(Read({{"AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "/v2/a"}})->ContainerUrl().value(),
            "http://169.254.170.2/v2/a");
}

TEST(MetadataTest, IsNamedOnlyOnEvidence) {
  const auto aws = [](const Variables::Map& variables, bool on_ec2) {
    return Read(variables)->InstanceMetadataUrl(on_ec2).value();
  };
  EXPECT_EQ(aws({}, false), "");
  EXPECT_EQ(aws({}, true), "http://169.254.169.254");
  EXPECT_EQ(aws({{"AWS_EC2_METADATA_SERVICE_ENDPOINT", "http://own/"}}, false), "http://own");
  EXPECT_EQ(aws({{"AWS_EC2_METADATA_DISABLED", "True"}}, true), "");

  const auto google = [](const Variables::Map& variables, bool on_gce) {
    return GoogleMetadataUrl(Variables(variables), on_gce);
  };
  EXPECT_EQ(google({}, false), "");
  EXPECT_EQ(google({}, true), "http://169.254.169.254");
  EXPECT_EQ(google({{"GCE_METADATA_HOST", "own:1"}}, false), "http://own:1");
  EXPECT_EQ(google({{"NO_GCE_CHECK", "true"}}, true), "");
  EXPECT_EQ(google({{"STORAGE_EMULATOR_HOST", "own"}}, true), "");
}

TEST(GcsApiUrlTest, TakesEachWayToWriteAnEndpoint) {
  const auto url = [](const std::string& name, const std::string& value) {
    return GcsApiUrl(Variables({{name, value}})).value();
  };
  EXPECT_EQ(url("OTHER", "a"), "https://storage.googleapis.com/storage/v1");
  EXPECT_EQ(url("STORAGE_EMULATOR_HOST", "own:1"), "http://own:1/storage/v1");
  EXPECT_EQ(url("STORAGE_EMULATOR_HOST", "https://own/"), "https://own/storage/v1");
  EXPECT_EQ(url("CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE", "https://own/storage/v1/"),
            "https://own/storage/v1");
}

TEST(DescribeAnswerTest, RepeatsOnlyWhatLooksLikeACode) {
  EXPECT_EQ(DescribeAnswer({.status = 403}, "AccessDenied"), "HTTP 403, AccessDenied");
  for (const char* code : {"", "AKIAEXAMPLE", "ya29.token", "bad key abc"}) {
    EXPECT_EQ(DescribeAnswer({.status = 403}, code), "HTTP 403");
  }
}

TEST(ProgramOutputTest, IsBounded) {
  const Variables variables(Variables::Map{{"WORD", "a b"}});
  EXPECT_EQ(ProgramOutput("echo \"$WORD\"", variables, absl::Minutes(1)).value(), "a b\n");
  EXPECT_THAT(ProgramOutput("exit 3", variables, absl::Minutes(1)), IsError(kInvalid, "status 3"));
  EXPECT_THAT(ProgramOutput("while :; do printf %9999s; done", variables, absl::Minutes(1)),
              IsError(kInvalid, "more than"));
  EXPECT_THAT(ProgramOutput("while :; do :; done", variables, absl::Milliseconds(10)),
              IsError(absl::StatusCode::kUnavailable, "in time"));
}

}  // namespace
}  // namespace weightlift
