load("//bazel:cc.bzl", "cc_binary", "cc_library")

cc_library(
    name = "flags",
    srcs = glob(["flags*.cc"]),
    hdrs = glob(["flags*.h"]),
    copts = ["-O0"],  # CLI11 takes most of a minute to optimise, to save microseconds.
    deps = [
        "//loader/base",
        "//loader/storage:address",
        "//rpc:endpoint",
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
        "//loader/any_storage",
        "//loader/checkpoint:scan",
        "//loader/device:devices",
        "//loader/plan:spec",
        "//loader/remote",
        "//loader/request",
        "//monitor",
        "//monitor:server",
        "//mpi:group",
        "//proto:group",
        "//rpc:client",
        "//worker",
        "//worker:allowed_storage",
        "//worker:share_server",
        "//worker/link",
        "//worker/transport:mpi_transport",
        "//worker/transport:socket_transport",
        "@env//:xxhash",
    ],
)
