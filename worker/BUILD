load("//bazel:cc.bzl", "cc_library")
load("//loader/device/stand_in:test.bzl", "stand_in_cc_test")

package(default_visibility = [
    "//cli:__subpackages__",
    "//python:__subpackages__",
    "//tests:__subpackages__",
    "//worker:__subpackages__",
])

cc_library(
    name = "worker",
    srcs = [
        "catalog.cc",
        "description.cc",
        "description.h",
        "destinations.cc",
        "history_log.cc",
        "holding.cc",
        "host_files.cc",
        "loan.cc",
        "loan.h",
        "part.cc",
        "part.h",
        "part_steps.cc",
        "pools.cc",
        "pools.h",
        "residence.cc",
        "residence_afresh.cc",
        "residence_leases.cc",
        "residence_lending.cc",
        "worker.cc",
    ],
    hdrs = [
        "catalog.h",
        "destinations.h",
        "history_log.h",
        "holding.h",
        "host_files.h",
        "residence.h",
        "worker.h",
    ],
    deps = [
        "//loader/checkpoint:manifest_wire",
        "//loader/checkpoint:scan",
        "//loader/device:host_memory",
        "//loader/pipeline",
        "//loader/plan:name_history",
        "//loader/plan:record",
        "//loader/plan:spec",
        "//loader/request",
        "//proto:attach",
        "//proto:control",
        "//worker/exchange",
        "@env//:xxhash",
    ],
)

cc_library(
    name = "share_server",
    srcs = [
        "connection.cc",
        "connection.h",
        "listener.cc",
        "listener.h",
        "share_server.cc",
    ],
    hdrs = ["share_server.h"],
    deps = [
        ":worker",
        "//worker/client:wire",
    ],
)

cc_library(
    name = "allowed_storage",
    srcs = [
        "allowed_addresses.cc",
        "allowed_storage.cc",
    ],
    hdrs = [
        "allowed_addresses.h",
        "allowed_storage.h",
    ],
    deps = [
        "//loader/checkpoint:manifest",
        "//loader/remote",
        "//loader/storage",
    ],
)

cc_library(
    name = "faulty_storage",
    testonly = True,
    hdrs = ["faulty_storage.h"],
    deps = ["//loader/storage:local_storage"],
)

cc_library(
    name = "worker_fixture",
    testonly = True,
    hdrs = ["worker_fixture.h"],
    visibility = ["//fuzz:__pkg__"],
    deps = [
        ":faulty_storage",
        ":share_server",
        ":worker",
        "//loader/checkpoint:testing",
        "//loader/device:devices",
        "//worker/client:wire",
    ],
)

stand_in_cc_test(
    name = "worker_test",
    srcs = [
        "allowed_storage_test.cc",
        "history_log_test.cc",
        "residence_test.cc",
        "share_server_test.cc",
        "worker_test.cc",
    ],
    tags = ["concurrent"],
    deps = [
        ":allowed_storage",
        ":worker_fixture",
        "//loader/storage:local_storage",
    ],
)
