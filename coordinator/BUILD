load("//bazel:cc.bzl", "cc_library")

package(default_visibility = [
    "//bench/fleet:__pkg__",
    "//cli:__subpackages__",
    "//coordinator:__subpackages__",
    "//job:__subpackages__",
    "//python:__subpackages__",
])

cc_library(
    name = "timeouts",
    hdrs = [
        "pacer.h",
        "timeouts.h",
    ],
)

cc_library(
    name = "coordinator",
    srcs = [
        "coordinator.cc",
        "listing.cc",
        "metrics_sampler.cc",
    ],
    hdrs = [
        "coordinator.h",
        "listing.h",
        "metrics_sampler.h",
    ],
    deps = [
        "//coordinator/load",
        "//monitor",
        "//proto:coordinator",
    ],
)
