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
        "destination.cc",
        "host_files.cc",
        "host_shards.cc",
        "source.cc",
    ],
    hdrs = [
        "destination.h",
        "host_files.h",
        "host_shards.h",
        "source.h",
    ],
    deps = [
        "//loader/checkpoint:manifest_wire",
        "//loader/plan:record",
        "//loader/request",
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
    deps = ["//worker/resident"],
)
