load("//bazel:cc.bzl", "cc_library")
load("//loader/device/stand_in:test.bzl", "stand_in_cc_test")

cc_library(
    name = "client",
    srcs = [
        "attach.cc",
        "device_choice.cc",
        "device_choice.h",
        "shard_table.cc",
        "shard_table.h",
    ],
    hdrs = ["attach.h"],
    visibility = ["//visibility:public"],
    deps = [
        "//base:unix_socket",
        "//loader/checkpoint:manifest",
        "//loader/device:cuda_device",
        "//loader/device:devices",
        "//proto:attach",
    ],
)

stand_in_cc_test(
    name = "client_test",
    srcs = [
        "attach_test.cc",
        "scripted_worker.h",
    ],
    tags = ["concurrent"],
    deps = [
        ":client",
        "//loader/device:cuda_driver",
    ],
)
