load("//bazel:cc.bzl", "cc_library")

package(default_visibility = [
    "//cli:__subpackages__",
    "//job:__subpackages__",
])

cc_library(
    name = "worker_links",
    srcs = ["worker_links.cc"],
    hdrs = ["worker_links.h"],
    deps = [
        "//coordinator/load",
        "//proto:fleet_grpc",
        "//transport/grpc:connection",
    ],
)

cc_library(
    name = "server",
    srcs = [
        "api_call.h",
        "api_service.cc",
        "coordinator_runtime.cc",
        "coordinator_runtime.h",
        "load_follower.cc",
        "load_follower.h",
        "server.cc",
        "services.h",
    ],
    hdrs = ["server.h"],
    deps = [
        ":worker_links",
        "//coordinator",
        "//proto:coordinator_grpc",
        "//proto:health",
        "@env//:grpc_reflection",
    ],
)
