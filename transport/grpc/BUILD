load("//bazel:cc.bzl", "cc_library", "cc_test")

package(default_visibility = [
    "//bench:__subpackages__",
    "//cli:__subpackages__",
    "//coordinator/server:__subpackages__",
    "//job:__subpackages__",
    "//monitor:__subpackages__",
    "//python:__subpackages__",
    "//transport:__subpackages__",
    "//worker/link:__subpackages__",
])

cc_library(
    name = "endpoint",
    srcs = ["endpoint.cc"],
    hdrs = ["endpoint.h"],
    deps = [
        "//base",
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
    ],
    hdrs = [
        "pinned_tls.h",
    ],
    deps = [
        "//transport:tls_identity",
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
        ":loopback",
        ":pinned_tls",
        "//proto:fleet",
    ],
)

cc_library(
    name = "client",
    srcs = ["client.cc"],
    hdrs = ["client.h"],
    deps = [
        ":connection",
        "//proto:coordinator_grpc",
    ],
)

cc_test(
    name = "grpc_test",
    size = "small",
    srcs = [
        "endpoint_test.cc",
        "peer_user_test.cc",
    ],
    deps = [
        ":loopback",
        "//base:testing",
    ],
)
