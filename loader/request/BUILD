load("//bazel:cc.bzl", "cc_library")

cc_library(
    name = "request",
    srcs = [
        "fetch.cc",
        "inspect.cc",
        "layers.cc",
        "layers.h",
        "request.cc",
    ],
    hdrs = [
        "fetch.h",
        "inspect.h",
        "request.h",
    ],
    implementation_deps = ["//base:fork_lock"],
    visibility = [
        "//bench/fleet:__pkg__",
        "//cli:__pkg__",
        "//job:__subpackages__",
        "//python:__pkg__",
        "//worker:__subpackages__",
    ],
    deps = [
        "//loader/cache",
        "//loader/checkpoint:scan",
        "//loader/device:devices",
        "//loader/family",
        "//loader/plan:strategy",
    ],
)
