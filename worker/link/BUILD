load("//bazel:cc.bzl", "cc_library")

package(default_visibility = [
    "//cli:__subpackages__",
    "//job:__subpackages__",
])

cc_library(
    name = "link",
    srcs = [
        "coordinator_stream.cc",
        "link.cc",
    ],
    hdrs = [
        "coordinator_stream.h",
        "link.h",
    ],
    deps = [
        "//monitor",
        "//proto:fleet_grpc",
        "//transport/grpc:connection",
        "//worker",
    ],
)
