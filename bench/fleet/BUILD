load("//bazel:cc.bzl", "cc_binary", "cc_library")

cc_library(
    name = "simulated_worker",
    srcs = ["simulated_worker.cc"],
    hdrs = ["simulated_worker.h"],
    deps = [
        "//loader/checkpoint:manifest_wire",
        "//loader/plan:record",
        "//loader/request",
        "//loader/storage:drivers",
    ],
)

cc_binary(
    name = "workers",
    srcs = ["workers.cc"],
    deps = [
        ":simulated_worker",
        "//proto:fleet_grpc",
        "//transport/grpc:connection",
    ],
)

cc_binary(
    name = "model",
    srcs = ["model.cc"],
    deps = [
        ":simulated_worker",
        "//coordinator",
        "//worker/exchange",
    ],
)
