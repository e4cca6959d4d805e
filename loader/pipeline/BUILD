load("//bazel:cc.bzl", "cc_library", "cc_test")

package(default_visibility = ["//loader:users"])

cc_library(
    name = "pipeline",
    srcs = [
        "digest.cc",
        "landing.cc",
        "lane.cc",
        "lane.h",
        "pipeline.cc",
        "planes.cc",
        "slices.cc",
        "slices.h",
        "weights.cc",
    ],
    hdrs = [
        "digest.h",
        "landing.h",
        "pipeline.h",
        "planes.h",
        "progress.h",
        "weights.h",
    ],
    deps = [
        "//loader/device",
        "//loader/device:host_memory",
        "//loader/diagnosis:recorder",
        "//loader/plan",
        "//loader/storage",
        "@env//:crypto",
    ],
)

cc_test(
    name = "pipeline_test",
    size = "small",
    srcs = [
        "pipeline_test.cc",
        "weights_test.cc",
    ],
    tags = ["concurrent"],
    deps = [
        ":pipeline",
        "//loader/base:testing",
        "//loader/device:devices",
        "//loader/layout:rules",
        "//loader/layout:testing",
    ],
)
