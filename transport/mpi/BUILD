load("//bazel:cc.bzl", "cc_binary", "cc_library")

package(default_visibility = [
    "//cli:__subpackages__",
    "//job:__subpackages__",
    "//transport:__subpackages__",
])

cc_library(
    name = "group",
    srcs = [
        "finalizer.cc",
        "group.cc",
        "launcher.cc",
        "mpi_library.cc",
    ],
    hdrs = [
        "finalizer.h",
        "group.h",
        "launcher.h",
        "mpi_library.h",
    ],
    deps = ["//base"],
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
        ":group",
        "//transport:port_core",
        "//transport/shm",
    ],
)

# These two are for the scenarios that run under mpirun.
cc_binary(
    name = "group_suite",
    testonly = True,
    srcs = ["group_test.cc"],
    copts = ["-O0"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        ":group",
        "//base:testing",
    ],
)

cc_binary(
    name = "libchecker.so",
    testonly = True,
    srcs = ["checker.cc"],
    linkopts = ["-lmpi"],
    linkshared = True,
    visibility = ["//tests:__subpackages__"],
)
