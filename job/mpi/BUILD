load("//bazel:cc.bzl", "cc_library")

package(default_visibility = ["//cli:__subpackages__"])

cc_library(
    name = "mpi",
    srcs = [
        "mpi_channel.cc",
        "rendezvous.cc",
    ],
    hdrs = [
        "mpi_channel.h",
        "rendezvous.h",
    ],
    deps = [
        "//job",
        "//proto:group",
        "//transport/mpi:mpi_transport",
    ],
)
