#include "loader/checkpoint/shared_manifest.h"

#include "base/testing.h"
#include "loader/checkpoint/manifest_wire.h"

namespace weightlift {
namespace {

std::shared_ptr<const Manifest> ManifestOfOne(const std::string& name) {
  return std::make_shared<const Manifest>(
      Manifest::Create({}, {{.name = name, .shape = {0}}}).value());
}

TEST(SharedManifestTest, IsTheOfferedOneOnlyForItsBytesAndWhileItIsOffered) {
  const std::shared_ptr<const Manifest> mine = ManifestOfOne(std::string(100, 'a'));
  const std::string encoded = EncodeManifest(*mine);
  {
    const OfferedManifest offer(mine);
    EXPECT_EQ(SharedManifest(encoded).value(), mine);
    ASSERT_NE(CompressManifest(encoded), encoded);
    EXPECT_EQ(SharedManifest(CompressManifest(encoded)).value(), mine);
    EXPECT_EQ(SharedManifest(EncodeManifest(*ManifestOfOne("b"))).value()->tensors()[0].name, "b");
    EXPECT_FALSE(SharedManifest(encoded.substr(0, encoded.size() - 1)).ok());
  }
  WL_ASSERT_OK_AND_ASSIGN(const auto decoded, SharedManifest(encoded));
  EXPECT_NE(decoded, mine);
  EXPECT_EQ(EncodeManifest(*decoded), encoded);
}

}  // namespace
}  // namespace weightlift
