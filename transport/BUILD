load("//bazel:cc.bzl", "cc_binary", "cc_library")

package(default_visibility = [
    "//bench:__subpackages__",
    "//cli:__subpackages__",
    "//job:__subpackages__",
    "//python:__subpackages__",
    "//transport:__subpackages__",
    "//worker:__subpackages__",
])

cc_library(
    name = "transport",
    hdrs = ["transport.h"],
    deps = ["//base"],
)

cc_library(
    name = "port_core",
    srcs = ["port_core.cc"],
    hdrs = ["port_core.h"],
    visibility = ["//transport:__subpackages__"],
    deps = [
        ":transport",
        "//loader/device:host_memory",
    ],
)

cc_library(
    name = "peer_address",
    srcs = ["peer_address.cc"],
    hdrs = ["peer_address.h"],
    visibility = [
        "//job:__subpackages__",
        "//transport:__subpackages__",
    ],
    deps = ["//base"],
)

cc_library(
    name = "tls_identity",
    srcs = ["tls_identity.cc"],
    hdrs = ["tls_identity.h"],
    deps = [
        "//base",
        "@env//:crypto",
    ],
)

# Shared memory within a machine, and TCP between machines.
cc_library(
    name = "socket_transport",
    srcs = ["socket_transport.cc"],
    hdrs = ["socket_transport.h"],
    deps = [
        "//transport/shm",
        "//transport/tcp",
    ],
)

cc_binary(
    name = "throughput",
    srcs = ["throughput.cc"],
    visibility = ["//visibility:public"],
    deps = [
        ":socket_transport",
        "//transport/mpi:mpi_transport",
    ],
)
