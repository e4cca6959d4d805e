load("//bazel:proto.bzl", "cc_proto")

package(default_visibility = ["//visibility:public"])

cc_proto(
    name = "layout",
    src = "weightlift/v1/layout.proto",
)

cc_proto(
    name = "manifest",
    src = "weightlift/internal/manifest.proto",
)

cc_proto(
    name = "report",
    src = "weightlift/v1/report.proto",
)
