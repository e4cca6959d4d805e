load("//bazel:cc.bzl", "cc_binary", "cc_library", "cc_test")

package(default_visibility = [
    "//bench:__subpackages__",
    "//cli:__subpackages__",
    "//python:__subpackages__",
    "//worker:__subpackages__",
])

cc_library(
    name = "transport",
    hdrs = ["transport.h"],
    deps = ["//loader/base"],
)

cc_library(
    name = "port_core",
    srcs = ["port_core.cc"],
    hdrs = ["port_core.h"],
    visibility = ["//visibility:private"],
    deps = [
        ":transport",
        "//loader/device:host_memory",
    ],
)

cc_library(
    name = "fake_transport",
    testonly = True,
    srcs = ["fake_transport.cc"],
    hdrs = ["fake_transport.h"],
    deps = [":port_core"],
)

cc_library(
    name = "peer_address",
    srcs = ["peer_address.cc"],
    hdrs = ["peer_address.h"],
    visibility = ["//visibility:private"],
    deps = [
        "//loader/base",
        "@env//:crypto",
    ],
)

cc_library(
    name = "grpc",
    srcs = [
        "grpc_link.cc",
        "grpc_listener.cc",
    ],
    hdrs = [
        "grpc_link.h",
        "grpc_listener.h",
        "grpc_wire.h",
    ],
    visibility = ["//visibility:private"],
    deps = [
        ":peer_address",
        ":port_core",
        "//rpc:endpoint",
        "//rpc:pinned_tls",
        "@env//:grpc",
    ],
)

cc_library(
    name = "neighbourhood",
    srcs = [
        "neighbour_socket.cc",
        "neighbourhood.cc",
    ],
    hdrs = [
        "neighbour_socket.h",
        "neighbourhood.h",
    ],
    visibility = ["//visibility:private"],
    deps = [
        ":peer_address",
        ":port_core",
        "//loader/device:shared_host_region",
        "//worker/client:wire",
    ],
)

cc_library(
    name = "socket_transport",
    srcs = ["socket_transport.cc"],
    hdrs = ["socket_transport.h"],
    deps = [
        ":grpc",
        ":neighbourhood",
    ],
)

cc_library(
    name = "mpi_transport",
    srcs = [
        "mpi_traffic.cc",
        "mpi_traffic.h",
        "mpi_transport.cc",
    ],
    hdrs = ["mpi_transport.h"],
    deps = [
        ":port_core",
        "//mpi:group",
    ],
)

cc_binary(
    name = "throughput",
    srcs = ["throughput.cc"],
    visibility = ["//visibility:public"],
    deps = [
        ":mpi_transport",
        ":socket_transport",
    ],
)

cc_library(
    name = "testing",
    testonly = True,
    hdrs = ["testing.h"],
    visibility = ["//visibility:private"],
    deps = [
        ":transport",
        "//loader/base:testing",
    ],
)

cc_library(
    name = "conformance",
    testonly = True,
    srcs = ["conformance_test.cc"],
    visibility = ["//visibility:private"],
    deps = [
        ":fake_transport",
        ":mpi_transport",
        ":socket_transport",
        ":testing",
    ],
    alwayslink = True,
)

cc_test(
    name = "transport_test",
    size = "small",
    srcs = ["faults_test.cc"],
    tags = ["concurrent"],
    deps = [
        ":conformance",
        ":fake_transport",
        ":grpc",
        ":neighbourhood",
        ":socket_transport",
        ":testing",
    ],
)

# The same suite, for tests/test_transports.py to run under mpirun.
cc_binary(
    name = "transport_suite",
    testonly = True,
    visibility = ["//tests:__pkg__"],
    deps = [":conformance"],
)
