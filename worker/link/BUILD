load("//bazel:cc.bzl", "cc_library")

cc_library(
    name = "link",
    srcs = ["link.cc"],
    hdrs = ["link.h"],
    visibility = [
        "//cli:__pkg__",
        "//job:__subpackages__",
        "//python:__subpackages__",
    ],
    deps = [
        "//monitor",
        "//proto:fleet_grpc",
        "//transport/grpc:connection",
        "//worker",
    ],
)
