load("//bazel:cc.bzl", "cc_binary", "cc_library")

cc_library(
    name = "flags",
    srcs = glob(["flags*.cc"]),
    hdrs = glob(["flags*.h"]),
    copts = ["-O0"],  # CLI11 takes most of a minute to optimise, to save microseconds.
    deps = [
        "//base",
        "//loader/storage:address",
        "//transport/grpc:endpoint",
    ],
)

cc_binary(
    name = "weightlift",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = ["flags*"],
    ),
    visibility = ["//visibility:public"],
    deps = [
        ":flags",
        "//coordinator",
        "//coordinator/server",
        "//job/grpc",
        "//loader/checkpoint:scan",
        "//loader/device:devices",
        "//loader/plan:spec",
        "//loader/request",
        "//loader/storage:registry",
        "//loader/storage/http:remote",
        "//monitor",
        "//monitor:server",
        "//proto:group",
        "//transport:socket_transport",
        "//transport/grpc:client",
        "//transport/mpi:group",
        "//transport/mpi:mpi_transport",
        "//worker",
        "//worker/access",
        "//worker/link",
        "//worker/resident:share_server",
        "@env//:xxhash",
    ],
)
