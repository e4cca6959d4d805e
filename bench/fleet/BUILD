load("//bazel:cc.bzl", "cc_binary")

cc_binary(
    name = "workers",
    srcs = [
        "simulated_worker.cc",
        "simulated_worker.h",
        "workers.cc",
    ],
    deps = [
        "//loader/checkpoint:manifest_wire",
        "//loader/plan:record",
        "//loader/request",
        "//loader/storage:drivers",
        "//proto:fleet_grpc",
        "//transport/grpc:connection",
    ],
)
