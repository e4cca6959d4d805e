load("//bazel:cc.bzl", "cc_library", "cc_test")

package(default_visibility = ["//loader:users"])

cc_library(
    name = "live",
    srcs = [
        "live_storage.cc",
        "live_view.cc",
    ],
    hdrs = [
        "live_storage.h",
        "live_view.h",
    ],
    deps = [
        "//loader/checkpoint:manifest",
        "//loader/device",
        "//loader/device:host_memory",
        "//loader/storage",
        "@env//:xxhash",
    ],
)

cc_test(
    name = "live_test",
    size = "small",
    srcs = ["live_test.cc"],
    deps = [
        ":live",
        "//base:testing",
    ],
)
