#include "transport/grpc/endpoint.h"

#include "base/testing.h"

namespace weightlift {
namespace {

auto Refused(const char* text) { return IsError(absl::StatusCode::kInvalidArgument, text); }

TEST(NetworkAddress, DefaultsToLoopback) {
  EXPECT_EQ(NetworkAddress::Parse("7717")->ToString(), "127.0.0.1:7717");
  EXPECT_EQ(NetworkAddress::Parse(":0")->ToString(), "127.0.0.1:0");
  EXPECT_EQ(NetworkAddress::Parse("[::1]:80")->ToString(), "[::1]:80");
  for (const char* text : {"", "node7", "node7:", "a:65536", "a:-1", "::1:80", "http://a:80"}) {
    EXPECT_THAT(NetworkAddress::Parse(text), Refused("not an address")) << text;
  }
}

TEST(Endpoint, OnlyLoopbackListensUnguarded) {
  for (const char* text : {"127.0.0.1:1", "127.9.9.9:1", "[::1]:1", "localhost:1", "1"}) {
    WL_EXPECT_OK(ListeningEndpoint(text, {})) << text;
  }
  for (const char* text : {"0.0.0.0:1", "[::]:1", "128.0.0.1:1", "127.0.0.1.example:1", "0:1"}) {
    EXPECT_THAT(ListeningEndpoint(text, {}), Refused("--insecure")) << text;
    WL_EXPECT_OK(ListeningEndpoint(text, {.insecure = true})) << text;
  }
}

TEST(Endpoint, ATokenNeitherGuardsNorLeavesTheMachineWithoutTls) {
  const ScratchFolder folder;
  const SecurityFlags flags{.token_file = folder.Write("token", "sesame\r\n")};
  EXPECT_THAT(ListeningEndpoint("0.0.0.0:1", flags), Refused("needs TLS"));
  EXPECT_THAT(DialingEndpoint("node7.example:1", flags), Refused("unencrypted"));

  WL_ASSERT_OK_AND_ASSIGN(const Endpoint endpoint, ListeningEndpoint("1", flags));
  EXPECT_TRUE(endpoint.Admits("bearer sesame"));
  for (const char* header : {"", "sesame", "Bearer ", "Bearer sesam", "Bearer sesame2"}) {
    EXPECT_FALSE(endpoint.Admits(header)) << header;
  }
}

TEST(Endpoint, NamesTheFileThatIsWrong) {
  const ScratchFolder folder;
  const std::string empty = folder.Write("empty", "\n");
  EXPECT_THAT(ListeningEndpoint("1", {.token_file = empty}), Refused("--token-file"));
  EXPECT_THAT(ListeningEndpoint("1", {.tls_cert = empty}), Refused("go together"));
  EXPECT_THAT(ListeningEndpoint("1", {.tls_cert = empty, .tls_key = empty}), Refused("no PEM"));
  EXPECT_THAT(DialingEndpoint("1", {.tls_ca = empty + "x"}), Refused("No such file"));
}

}  // namespace
}  // namespace weightlift
