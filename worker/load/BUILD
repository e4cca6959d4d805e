load("//bazel:cc.bzl", "cc_library")

package(default_visibility = [
    "//cli:__subpackages__",
    "//job:__subpackages__",
    "//python:__subpackages__",
    "//worker:__subpackages__",
])

cc_library(
    name = "host_shards",
    srcs = [
        "description.cc",
        "description.h",
        "destinations.cc",
        "host_files.cc",
        "host_shards.cc",
    ],
    hdrs = [
        "destinations.h",
        "host_files.h",
        "host_shards.h",
    ],
    deps = [
        "//loader/checkpoint:scan",
        "//loader/plan:record",
        "//proto:attach",
        "//worker/exchange",
    ],
)

cc_library(
    name = "load_task",
    srcs = [
        "load_task.cc",
        "load_task_steps.cc",
        "peer_transfer.cc",
    ],
    hdrs = [
        "load_task.h",
        "peer_transfer.h",
    ],
    visibility = ["//worker:__subpackages__"],
    deps = [
        "//loader/checkpoint:manifest_wire",
        "//loader/request",
        "//worker/resident",
    ],
)
