load("//bazel:cc.bzl", "cc_library")

package(default_visibility = [
    "//cli:__subpackages__",
    "//coordinator:__subpackages__",
    "//job:__subpackages__",
    "//python:__subpackages__",
])

cc_library(
    name = "timeouts",
    hdrs = ["timeouts.h"],
)

cc_library(
    name = "coordinator",
    srcs = [
        "coordinator.cc",
        "listing.cc",
    ],
    hdrs = [
        "coordinator.h",
        "listing.h",
    ],
    deps = [
        "//coordinator/load",
        "//proto:coordinator",
    ],
)
