load("//bazel:cc.bzl", "cc_binary", "cc_library", "cc_test")

cc_library(
    name = "fake_transport",
    testonly = True,
    srcs = ["fake_transport.cc"],
    hdrs = ["fake_transport.h"],
    visibility = ["//worker:__subpackages__"],
    deps = ["//transport:port_core"],
)

cc_library(
    name = "testing",
    testonly = True,
    hdrs = ["testing.h"],
    deps = [
        "//base:testing",
        "//transport",
    ],
)

cc_library(
    name = "conformance",
    testonly = True,
    srcs = ["conformance_test.cc"],
    deps = [
        ":fake_transport",
        ":testing",
        "//transport:socket_transport",
        "//transport/mpi:mpi_transport",
    ],
    alwayslink = True,
)

cc_test(
    name = "transport_test",
    size = "small",
    srcs = ["faults_test.cc"],
    tags = ["concurrent"],
    deps = [":conformance"],
)

# The same suite, for tests/exchange/test_transports.py to run under mpirun.
cc_binary(
    name = "transport_suite",
    testonly = True,
    visibility = ["//tests:__subpackages__"],
    deps = [":conformance"],
)
