load("//bazel:cc.bzl", "cc_library")

package(default_visibility = [
    "//cli:__subpackages__",
    "//job:__subpackages__",
    "//python:__subpackages__",
])

cc_library(
    name = "grpc",
    srcs = [
        "heartbeat_rpc.cc",
        "job_server.cc",
        "membership.cc",
        "one_shot_server.cc",
    ],
    hdrs = [
        "heartbeat_rpc.h",
        "job_server.h",
        "membership.h",
        "one_shot_server.h",
    ],
    deps = [
        "//coordinator/server",
        "//proto:one_shot_grpc",
    ],
)
