// A rule file, applied to a small checkpoint.

#include "absl/log/check.h"
#include "base/status.h"
#include "fuzz/plan_checks.h"
#include "fuzz/targets.h"
#include "loader/layout/rules.h"
#include "loader/layout/testing.h"

namespace weightlift {
namespace {

// What comes before the first '{' is the mesh, of six devices.
absl::Status TakeLayout(std::string_view input) {
  using enum DType;
  static const auto manifest = std::make_shared<const Manifest>(ManifestOf({
      {"0.q", {12, 6}},
      {"0.k", {6, 6}},
      {"1.q", {12, 6}},
      {"1.k", {6, 6}},
      {"x", {5, 7, 3}, kBF16},
      {"packed", {6, 12}, kF4},
      {"scalar", {}, kI64},
      {"empty", {0, uint64_t{1} << 63}, kF16},
      {"\x1b\n\xc3\xa9", {9}, kU8},
  }));
  const size_t start = std::min(input.find('{'), input.size());
  v1::LoadSpec spec;
  spec.set_mesh(input.substr(0, start));
  WL_ASSIGN_OR_RETURN(*spec.mutable_rules(), ParseLayout(input.substr(start)));
  const std::string text = FormatLayout(spec.rules());
  CHECK_EQ(FormatLayout(ParseLayout(text).value()), text);
  return PlanAndCheck(manifest, spec, 3);
}

// NOLINTBEGIN(bugprone-suspicious-missing-comma)
std::vector<std::string> LayoutSeeds() {
  return {
      R"({"version":1,"rules":[{"match":".*","min_dims":1,"split":[{"axes":["a"]}]}]})",
      R"(a=2,b=3{"rules":[{"match":"x","dtype":"f32","split":[{"dim":-1,"axes":["a"]},)"
      R"({"dim":1,"axes":["b"]}]},{"match":"s.*","skip":true},)"
      R"({"match":".*","warn_over_bytes":9}]})",
      R"(a=3,b=2{"rules":[{"match":"0.q","split":[{"axes":["b","a"],"segments":[8,4],)"
      R"("granule":2}]},{"match":".\\.k","split":[{"axes":["a"],"granule":6,"repeat":true}]}]})",
      R"({"optional_axes":["a","b"],"rules":[{"match":"packed|.*k","split":[{"dim":1,)"
      R"("axes":["a"],"block":4,"even":true}]}]})",
      R"j(a=2,b=3{"rules":[{"match":"(\\d)\\.(q|k)","rename":"qk","stack":{"index":"\\1",)j"
      R"("count":2},"concat":{"dim":1,"part":"\\2","order":["q","k"]},)"
      R"("split":[{"dim":1,"axes":["b"]},{"axes":["a"]}]}]})",
      R"j(a=2,b=3{"rules":[{"match":"(\\d)(.*)","rename":"l\\2\\1","place":[{"axis":"a",)j"
      R"("at":["\\1"],"of":2},{"axis":"b","at":["0","-1"]}]}]})",
  };
}
// NOLINTEND(bugprone-suspicious-missing-comma)

}  // namespace

FuzzTarget LayoutTarget() { return {"layout", TakeLayout, LayoutSeeds}; }

}  // namespace weightlift
