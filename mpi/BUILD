load("//bazel:cc.bzl", "cc_binary", "cc_library")

package(default_visibility = [
    "//cli:__subpackages__",
    "//worker/transport:__pkg__",
])

cc_library(
    name = "group",
    srcs = [
        "departure.cc",
        "group.cc",
        "launcher.cc",
        "mpi_library.cc",
    ],
    hdrs = [
        "departure.h",
        "group.h",
        "launcher.h",
        "mpi_library.h",
    ],
    deps = ["//loader/base"],
)

# These two are for the scenarios that run under mpirun.
cc_binary(
    name = "group_suite",
    testonly = True,
    srcs = ["group_test.cc"],
    copts = ["-O0"],
    visibility = ["//tests:__pkg__"],
    deps = [
        ":group",
        "//loader/base:testing",
    ],
)

cc_binary(
    name = "libchecker.so",
    testonly = True,
    srcs = ["checker.cc"],
    linkopts = ["-lmpi"],
    linkshared = True,
    visibility = ["//tests:__pkg__"],
)
