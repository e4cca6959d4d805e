load("//bazel:cc.bzl", "cc_binary", "cc_library", "cc_test")

package(default_visibility = ["//loader:users"])

cc_library(
    name = "address",
    srcs = ["address.cc"],
    hdrs = ["address.h"],
    visibility = ["//loader:users_of_pure_stages"],
    deps = ["//loader/base"],
)

cc_library(
    name = "storage",
    hdrs = [
        "cache_tally.h",
        "storage.h",
    ],
    deps = [":address"],
)

cc_library(
    name = "local_file",
    srcs = [
        "cache_probe.cc",
        "huge_fetch.cc",
        "local_file.cc",
        "medium.cc",
        "thread_queue.cc",
        "uring_queue.cc",
        "writers.cc",
        "writers.h",
    ],
    hdrs = [
        "cache_probe.h",
        "huge_fetch.h",
        "local_file.h",
        "local_queues.h",
        "medium.h",
    ],
    visibility = ["//visibility:private"],
    deps = [
        ":storage",
        "@env//:uring",
    ],
)

cc_library(
    name = "local_storage",
    srcs = ["local_storage.cc"],
    hdrs = ["local_storage.h"],
    deps = [
        ":local_file",
        ":storage",
    ],
)

cc_test(
    name = "storage_test",
    size = "small",
    srcs = ["storage_test.cc"],
    tags = ["concurrent"],
    deps = [
        ":local_file",
        ":local_storage",
        "//loader/base:testing",
    ],
)

# Drivers need real servers, so tests/support/conformance.py runs it.
cc_binary(
    name = "conformance",
    testonly = True,
    srcs = ["conformance.cc"],
    visibility = ["//tests:__pkg__"],
    deps = [
        "//loader/any_storage",
        "//loader/base:testing",
    ],
)
