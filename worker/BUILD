load("//bazel:cc.bzl", "cc_library")
load("//loader/device/stand_in:test.bzl", "stand_in_cc_test")

package(default_visibility = [
    "//cli:__subpackages__",
    "//job:__subpackages__",
    "//python:__subpackages__",
    "//worker:__subpackages__",
])

cc_library(
    name = "worker",
    srcs = [
        "pools.cc",
        "pools.h",
        "worker.cc",
    ],
    hdrs = ["worker.h"],
    deps = [
        "//loader/storage:server_wait",
        "//worker/load:load_task",
    ],
)

stand_in_cc_test(
    name = "worker_test",
    srcs = ["worker_test.cc"],
    tags = ["concurrent"],
    deps = ["//worker/testing:worker_fixture"],
)
