load("//bazel:cc.bzl", "cc_library", "cc_test")

cc_library(
    name = "targets",
    testonly = True,
    srcs = [
        "attach.cc",
        "checkpoint.cc",
        "config.cc",
        "exchange.cc",
        "layout.cc",
        "memory_storage.h",
        "plan_checks.cc",
        "plan_checks.h",
        "targets.cc",
    ],
    hdrs = ["targets.h"],
    copts = ["-O1"],
    deps = [
        "//loader/checkpoint:manifest_wire",
        "//loader/family",
        "//loader/layout:testing",
        "//worker/client",
        "//worker/exchange",
        "//worker/testing:worker_fixture",
    ],
)

cc_test(
    name = "seeds_test",
    size = "small",
    srcs = ["seeds_test.cc"],
    deps = [":targets"],
)
