load("//bazel:cc.bzl", "cc_library", "cc_test")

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
    deps = [
        "//loader/storage",
        "@env//:uring",
    ],
)

cc_library(
    name = "local_storage",
    srcs = ["local_storage.cc"],
    hdrs = ["local_storage.h"],
    visibility = ["//loader:users"],
    deps = [":local_file"],
)

cc_test(
    name = "storage_test",
    size = "small",
    srcs = ["storage_test.cc"],
    tags = ["concurrent"],
    deps = [
        ":local_storage",
        "//base:testing",
    ],
)
