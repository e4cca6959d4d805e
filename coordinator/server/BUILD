load("//bazel:cc.bzl", "cc_library")

package(default_visibility = [
    "//cli:__subpackages__",
    "//job:__subpackages__",
])

cc_library(
    name = "server",
    srcs = [
        "api_service.cc",
        "coordinator_runtime.cc",
        "fleet_service.cc",
        "follow.cc",
        "metrics_sampler.cc",
        "server.cc",
    ],
    hdrs = [
        "coordinator_runtime.h",
        "follow.h",
        "metrics_sampler.h",
        "server.h",
        "services.h",
    ],
    deps = [
        "//coordinator",
        "//monitor",
        "//proto:coordinator_grpc",
        "//proto:fleet_grpc",
        "//proto:health",
        "//transport/grpc:connection",
        "@env//:grpc_reflection",
    ],
)
