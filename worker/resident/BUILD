load("//bazel:cc.bzl", "cc_library")
load("//loader/device/stand_in:test.bzl", "stand_in_cc_test")

package(default_visibility = [
    "//cli:__subpackages__",
    "//job:__subpackages__",
    "//python:__subpackages__",
    "//worker:__subpackages__",
])

cc_library(
    name = "resident",
    srcs = [
        "catalog.cc",
        "history_log.cc",
        "resident_model.cc",
        "resident_model_leases.cc",
        "resident_model_reload.cc",
        "resident_model_sending.cc",
    ],
    hdrs = [
        "catalog.h",
        "history_log.h",
        "resident_model.h",
    ],
    deps = [
        "//loader/plan:name_history",
        "//worker/load:host_shards",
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
        "//base:unix_socket",
        "//worker",
    ],
)

stand_in_cc_test(
    name = "resident_test",
    srcs = [
        "history_log_test.cc",
        "resident_model_test.cc",
        "share_server_test.cc",
    ],
    tags = ["concurrent"],
    deps = [
        "//worker/testing:worker_fixture",
    ],
)
