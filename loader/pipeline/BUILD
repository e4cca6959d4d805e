load("//bazel:cc.bzl", "cc_library")
load("//loader/device/stand_in:test.bzl", "stand_in_cc_test")

package(default_visibility = ["//loader:users"])

cc_library(
    name = "pipeline",
    srcs = [
        "block_reader.cc",
        "block_router.cc",
        "digest.cc",
        "file_checks.cc",
        "lane.cc",
        "lane.h",
        "pipeline.cc",
        "planes.cc",
        "scatter_list.cc",
        "slices.cc",
        "slices.h",
        "staging_ring.cc",
        "stream_window.cc",
        "weights.cc",
    ],
    hdrs = [
        "block_reader.h",
        "block_router.h",
        "digest.h",
        "file_checks.h",
        "pipeline.h",
        "planes.h",
        "progress.h",
        "scatter_list.h",
        "staging_ring.h",
        "stream_window.h",
        "weights.h",
    ],
    deps = [
        "//loader/cache",
        "//loader/device",
        "//loader/device:host_memory",
        "//loader/device:numa",
        "//loader/diagnosis:recorder",
        "//loader/plan",
        "//loader/storage",
        "//proto:exchange",
    ],
)

stand_in_cc_test(
    name = "pipeline_test",
    srcs = [
        "block_router_test.cc",
        "pipeline_test.cc",
        "staging_ring_test.cc",
        "weights_test.cc",
    ],
    tags = ["concurrent"],
    deps = [
        ":pipeline",
        "//base:testing",
        "//loader/device:devices",
        "//loader/layout:rules",
        "//loader/layout:testing",
    ],
)
