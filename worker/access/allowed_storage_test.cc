#include "worker/access/allowed_storage.h"

#include <filesystem>
#include <functional>

#include "loader/checkpoint/scan.h"
#include "loader/checkpoint/testing.h"
#include "loader/storage/local/local_storage.h"
#include "worker/access/allowed_addresses.h"

namespace weightlift {
namespace {

constexpr absl::StatusCode kDenied = absl::StatusCode::kPermissionDenied;

// Local storage that first lets the test change things, as another process might.
class RacedStorage final : public Storage {
 public:
  explicit RacedStorage(std::function<void()> race) : race_(std::move(race)) {}

  absl::StatusOr<EntryKind> Stat(const std::string& path) override { return Raced().Stat(path); }
  absl::StatusOr<std::vector<std::string>> List(const std::string& folder) override {
    return Raced().List(folder);
  }
  absl::StatusOr<std::unique_ptr<File>> Open(const std::string& path) override {
    return Raced().Open(path);
  }
  std::unique_ptr<ReadQueue> NewQueue(int depth, Fallbacks& fallbacks) override {
    return inner_->NewQueue(depth, fallbacks);
  }

 private:
  Storage& Raced() {
    race_();
    return *inner_;
  }

  std::function<void()> race_;
  std::unique_ptr<Storage> inner_ = NewLocalStorage();
};

TEST(AllowedAddresses, GoByWholeComponents) {
  const auto covers = [](const char* prefix, const char* address) {
    return IsUnderAddress(address, ParseAddressPrefix(prefix).value());
  };
  EXPECT_TRUE(covers("s3://b/in/", "s3://b/in"));
  EXPECT_TRUE(covers("s3://b/in", "s3://b/in/a..b/c@d"));
  EXPECT_TRUE(covers("gs://", "gs://any/thing"));
  EXPECT_TRUE(covers("hf://org/model/sub", "hf://org/model@refs%2Fpr%2F1/sub/file"));
  EXPECT_TRUE(covers("hf://org", "hf://org/model@main"));
  EXPECT_TRUE(covers("hf://models/org", "hf://org/model@main"));
  EXPECT_TRUE(covers("hf://org/model/sub", "hf://models/org/model@main/sub/file"));
  EXPECT_FALSE(covers("hf://models/org", "hf://models/other/model"));
  EXPECT_FALSE(covers("s3://b/in", "s3://b/in2"));
  EXPECT_FALSE(covers("s3://b/in", "gs://b/in"));
  EXPECT_FALSE(covers("hf://org/model/sub", "hf://org/model/sub@x/file"));
  EXPECT_TRUE(covers("hf://gpt2", "hf://gpt2@main/file"));
  EXPECT_TRUE(covers("hf://org/model", "hf://org/model@refs/pr/1/file"));
  EXPECT_FALSE(covers("hf://org/model/pr", "hf://org/model@refs/pr/1/file"));
  for (const char* rest : {".b/x", ":1/x", "@b/x", "/../x", "/%2E./x", "/..%2fx", "/..\\x",
                           "/..;/x", "/%252e%252e/x", "/.\t./x", "/x?y"}) {
    EXPECT_FALSE(covers("https://a", absl::StrCat("https://a", rest).c_str())) << rest;
  }
  for (const char* prefix :
       {"hf://org/model@main", "https://a/b?c", "https://u:p@a", "s3://b/.."}) {
    EXPECT_THAT(ParseAddressPrefix(prefix), IsError(absl::StatusCode::kInvalidArgument, "--allow"));
  }
}

// A scratch tree with files inside and outside of the folder "in".
class AllowedStorageTest : public testing::Test {
 protected:
  AllowedStorageTest() {
    for (const char* name : {"in/file", "in/sub/file", "in2/file", "out/file"}) Write(name);
  }

  std::string At(std::string_view name) const { return absl::StrCat(root_, "/", name); }
  void Write(std::string_view name) const {
    WriteSafetensors(folder_, name, {{"w", DType::kU8, {1}, "w"}});
  }
  void Link(std::string_view name, const std::string& target) const {
    std::filesystem::create_directories(std::filesystem::path(At(name)).parent_path());
    std::filesystem::remove(At(name));
    std::filesystem::create_symlink(target, At(name));
  }
  std::unique_ptr<Storage> Allow(std::string_view name) const {
    return NewAllowedStorage(NewLocalStorage(), {At("in/sub"), At(name)}).value();
  }

  ScratchFolder folder_;
  std::string root_ = std::filesystem::canonical(folder_.path());
};

TEST_F(AllowedStorageTest, ResolvesLinksInPathsAndInPrefixes) {
  Link("alias", "in");
  Link("out/back", "../in/file");
  Link("in/absolute", At("in/sub"));
  const auto storage = Allow("alias/");
  for (const char* name :
       {"in/file", "alias/file", "out/back", "in/absolute/../file", "in/../in//./file"}) {
    EXPECT_EQ(storage->Stat(At(name)).value(), EntryKind::kFile);
    EXPECT_EQ(storage->Open(At(name)).value()->path(), At(name));
  }
  EXPECT_THAT(storage->List(At("alias")).value(), testing::ElementsAre("absolute", "file", "sub"));
  WL_EXPECT_OK(NewAllowedStorage(NewLocalStorage(), {"/"}).value()->Open(At("out/file")));
}

TEST_F(AllowedStorageTest, DeniesWhatIsOutsideAlikeWhetherOrNotItExists) {
  Link("in/escape", "../out");
  Link("in/direct", At("out/file"));
  Link("in/probe", "../out/../in/file");
  Link("out/onward", "../in2");
  const auto storage = Allow("in");
  const auto errors = [&] {
    std::vector<absl::Status> all;
    for (const char* name : {"", "in2/file", "out", "out/file", "in/../out/file", "out/../in/file",
                             "in/escape/file", "in/escape/onward/file", "in/direct", "in/probe"}) {
      for (const absl::Status& status :
           {storage->Stat(At(name)).status(), storage->List(At(name)).status(),
            storage->Open(At(name)).status()}) {
        EXPECT_THAT(status, IsError(kDenied, At(name)));
        EXPECT_THAT(status, IsError(kDenied, "--allow"));
        all.push_back(status);
      }
    }
    return all;
  };
  const std::vector<absl::Status> before = errors();
  std::filesystem::remove_all(At("out"));
  std::filesystem::remove_all(At("in2"));
  EXPECT_EQ(errors(), before);
}

TEST_F(AllowedStorageTest, KeepsTheOrdinaryErrorsInside) {
  Link("in/loop", "loop");
  const auto storage = Allow("in");
  EXPECT_THAT(storage->Stat(At("in/no")), IsError(absl::StatusCode::kNotFound, "in/no does not"));
  EXPECT_THAT(storage->List(At("in/file")), IsError(absl::StatusCode::kNotFound, At("in/file")));
  EXPECT_THAT(storage->Open(At("in/loop")), IsError(absl::StatusCode::kInvalidArgument, "in/loop"));
}

TEST_F(AllowedStorageTest, RefusesBadPathsAndPrefixes) {
  constexpr absl::StatusCode kInvalid = absl::StatusCode::kInvalidArgument;
  EXPECT_THAT(Allow("in")->Open("in/file"), IsError(kInvalid, "relative"));
  EXPECT_THAT(Allow("in")->Stat(At("in/file") + '\0'), IsError(kInvalid, "not a path"));
  EXPECT_THAT(NewAllowedStorage(NewLocalStorage(), {}), IsError(kInvalid, "--allow"));
  EXPECT_THAT(NewAllowedStorage(NewLocalStorage(), {At("in"), At("typo")}),
              IsError(absl::StatusCode::kNotFound, "typo"));
  EXPECT_FALSE(NewAllowedStorage(NewLocalStorage(), {""}).ok());
}

TEST_F(AllowedStorageTest, ALinkThatChangesAfterTheCheckLeadsNowhere) {
  const auto storage =
      NewAllowedStorage(std::make_unique<RacedStorage>([&] { Link("in/link", root_); }), {At("in")})
          .value();
  Write("in/sub/out/file");
  Link("in/link", "sub");
  EXPECT_THAT(storage->Open(At("in/link/out/file")), IsError(kDenied, "--allow"));
  Link("in/link", "sub");
  EXPECT_THAT(storage->List(At("in/link")).value(), testing::ElementsAre("file", "out"));
  EXPECT_EQ(std::filesystem::read_symlink(At("in/link")), root_);
}

TEST_F(AllowedStorageTest, AHuggingFaceCacheNeedsItsBlobsAllowed) {
  Write("hub/models--a/blobs/b1");
  folder_.Write("hub/models--a/refs/main", "r1");
  const std::string snapshot = "hub/models--a/snapshots/r1";
  Link(snapshot + "/model.safetensors", "../../blobs/b1");
  WL_EXPECT_OK(ScanCheckpoint(*Allow("hub"), At("hub/models--a"), {}));
  WL_EXPECT_OK(ScanCheckpoint(*Allow("hub/models--a"), At(snapshot), {}));
  const absl::Status denied = ScanCheckpoint(*Allow(snapshot), At(snapshot), {}).status();
  EXPECT_THAT(denied, IsError(kDenied, "a link to " + At("hub/models--a/blobs/b1")));
  EXPECT_TRUE(denied.message().ends_with("a folder that holds it")) << denied;
}

TEST_F(AllowedStorageTest, AScanSkipsNothingThatIsDenied) {
  const std::string index = R"({"weight_map": {"w": "part.safetensors"}})";
  Write("in/index/model.safetensors");
  Link("in/index/model.safetensors.index.json", folder_.Write("out/index.json", index));
  folder_.Write("in/named/model.safetensors.index.json", index);
  Link("in/named/part.safetensors", At("out/file"));
  Write("in/series/model-00001-of-00002.safetensors");
  Link("in/series/model-00002-of-00002.safetensors", At("out/file"));
  Write("in/repo/snapshots/r1/model.safetensors");
  Link("in/repo/refs", At("out"));
  for (const char* name : {"in/index", "in/named", "in/series", "in/repo", "out"}) {
    EXPECT_THAT(ScanCheckpoint(*Allow("in"), At(name), {}), IsError(kDenied, "--allow")) << name;
  }
}

TEST(AllowedAddressesTest, ARedirectIsJudgedByItsOriginAndPath) {
  const std::vector<std::string> prefixes = {"/models", "s3://a.test", "https://a.test/my models/",
                                             "http://b.test:80"};
  for (const char* url : {"https://A.test:443/my%20models/w?signed", "https://a.test/my%20models/",
                          "http://b.test/w"}) {
    EXPECT_TRUE(IsRedirectUnder(url, prefixes)) << url;
  }
  for (const char* url : {"https://a.test/my%20models2", "https://a.test/my%20models/%2e%2e/w",
                          "http://a.test/my%20models/w", "http://b.test:81/",
                          "http://b.test@c.test/", "http://c.test?@b.test/"}) {
    EXPECT_FALSE(IsRedirectUnder(url, prefixes)) << url;
  }
}

}  // namespace
}  // namespace weightlift
