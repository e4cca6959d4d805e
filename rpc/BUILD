load("//bazel:cc.bzl", "cc_library", "cc_test")

package(default_visibility = [
    "//bench/fleet:__pkg__",
    "//cli:__pkg__",
    "//coordinator/server:__pkg__",
    "//monitor:__pkg__",
    "//python:__subpackages__",
    "//worker/link:__pkg__",
    "//worker/transport:__pkg__",
])

cc_library(
    name = "endpoint",
    srcs = ["endpoint.cc"],
    hdrs = ["endpoint.h"],
    deps = [
        "//loader/base",
        "@env//:crypto",
    ],
)

cc_library(
    name = "loopback",
    srcs = [
        "loopback.cc",
        "peer_user.cc",
    ],
    hdrs = [
        "loopback.h",
        "peer_user.h",
    ],
    visibility = ["//visibility:private"],
    deps = [":endpoint"],
)

cc_library(
    name = "pinned_tls",
    srcs = [
        "pinned_tls.cc",
        "tls_identity.cc",
    ],
    hdrs = [
        "pinned_tls.h",
        "tls_identity.h",
    ],
    deps = [
        "@env//:crypto",
        "@env//:grpc",
    ],
)

cc_library(
    name = "connection",
    srcs = [
        "connection.cc",
        "listening_port.cc",
    ],
    hdrs = [
        "connection.h",
        "frames.h",
        "listening_port.h",
    ],
    deps = [
        ":endpoint",
        ":loopback",
        ":pinned_tls",
        "//proto:fleet",
        "@env//:grpc",
    ],
)

cc_library(
    name = "client",
    srcs = [
        "client.cc",
        "one_shot_client.cc",
    ],
    hdrs = [
        "client.h",
        "one_shot_client.h",
    ],
    deps = [
        ":connection",
        "//proto:coordinator_grpc",
        "//proto:one_shot_grpc",
    ],
)

cc_test(
    name = "rpc_test",
    size = "small",
    srcs = [
        "endpoint_test.cc",
        "peer_user_test.cc",
    ],
    deps = [
        ":endpoint",
        ":loopback",
        "//loader/base:testing",
    ],
)
